"""A mail's templates, found by Django's loaders: NAME.subject.txt, with NAME.txt, NAME.html or both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.db import Error
from django.template import Context, TemplateDoesNotExist, engines, loader
from django.template.backends.django import Template

from celerybus.channels.secrets import quotable, revealed
from celerybus.channels.templates import ENDINGS, HTML, Templates
from celerybus.model.outcomes import PermanentError


class DjangoTemplates(Templates):
    def __init__(self, folder: str) -> None:
        """`folder` is within the folders of templates."""
        self.folder = Path(folder)

    def check(self) -> list[str]:
        files, problems = self._files(), []
        for file in files:
            try:
                loader.get_template((self.folder / file).as_posix())
            except Exception as error:
                problems.append(f"The template {file!r} does not compile: {error}")
        return problems

    def _files(self) -> list[str]:
        folders = [Path(each, self.folder) for engine in engines.all() for each in engine.template_dirs]
        found = {path.relative_to(folder).as_posix() for folder in folders for path in folder.rglob("*")}
        return sorted(file for file in found if file.endswith(ENDINGS))

    def _render(self, file: str, data: Mapping[str, Any]) -> str | None:
        template: Any = None
        try:
            template = loader.get_template((self.folder / file).as_posix())
            if isinstance(template, Template) and not file.endswith(HTML):  # Django would escape plain text too
                return str(template.template.render(Context(revealed(data), autoescape=False)))
            return str(template.render(revealed(data)))
        except Exception as error:
            if template is None and isinstance(error, TemplateDoesNotExist):
                return None
            if isinstance(error, OSError | Error):
                raise  # the disk or the database may do better on the next attempt
            problem = quotable(f"{type(error).__name__}: {error}", data)
        # Raised out here, so that it keeps no link to an error that may quote a secret.
        raise PermanentError(f"The template {file!r} cannot be rendered: {problem}")
