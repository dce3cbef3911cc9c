from importlib import import_module

from django.apps import AppConfig


class BenchmarkConfig(AppConfig):
    name = "benchmarks.django_orm"

    def ready(self) -> None:
        import_module(f"{self.name}.tasks")
