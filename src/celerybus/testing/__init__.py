"""For an application's tests. pytest imports this package in every suite, so `TestBus` is loaded when first named."""

from typing import TYPE_CHECKING

__all__ = ["TestBus"]

if TYPE_CHECKING:
    from celerybus.testing.testbus import TestBus
else:

    def __getattr__(name):
        if name != "TestBus":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from celerybus.testing.testbus import TestBus

        return TestBus
