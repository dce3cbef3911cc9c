"""A mail's templates, found by Django's loaders: NAME.subject.txt, with NAME.txt, NAME.html or both."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from django.conf import settings
from django.db import Error
from django.template import Context, TemplateDoesNotExist, TemplateSyntaxError, engines, loader
from django.template.backends.django import Template
from django.utils.translation import get_supported_language_variant, override

from celerybus.channels.secrets import quotable, revealed
from celerybus.channels.templates import ENDINGS, HTML, Rendered, Templates
from celerybus.model.locales import checked_locale
from celerybus.model.outcomes import PermanentError


class DjangoTemplates(Templates):
    def __init__(self, folder: str) -> None:
        """`folder` is within the folders of templates."""
        self.folder = Path(folder)

    def render(self, name: str, data: Mapping[str, Any], locale: str | None = None) -> Rendered:
        """In the nearest of the project's LANGUAGES, whichever is active where this is called."""
        try:
            language = get_supported_language_variant((checked_locale(locale) or "").lower())
        except LookupError:
            language = settings.LANGUAGE_CODE
        with override(language):
            return super().render(name, data, locale)

    def check(self) -> list[str]:
        files, problems = self._files(), []
        for file in files:
            try:
                loader.get_template((self.folder / file).as_posix())
            except Exception as error:
                problems.append(f"The template {file!r} does not compile: {error}")
        return problems + self._check_translations(files)

    def _exists(self, file: str) -> bool:
        try:
            loader.get_template((self.folder / file).as_posix())
        except TemplateDoesNotExist:
            return False
        except TemplateSyntaxError:  # it is there, and rendering it will say what is wrong
            pass
        return True

    def _files(self) -> list[str]:
        folders = [Path(each, self.folder) for engine in engines.all() for each in engine.template_dirs]
        found = {path.relative_to(folder).as_posix() for folder in folders for path in folder.rglob("*")}
        return sorted(file for file in found if file.endswith(ENDINGS))

    def _render(self, file: str, data: Mapping[str, Any], translation: str | None) -> str | None:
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
