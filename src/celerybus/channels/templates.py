"""A folder of Jinja templates: NAME.subject.txt, with NAME.txt, NAME.html or both. Translations are in locales/de/."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.meta import find_referenced_templates

from celerybus.channels.secrets import quotable, revealed
from celerybus.channels.translations import LOCALES, folders_for, locale_of, nearest, untranslated
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.locales import checked_locale
from celerybus.model.outcomes import PermanentError
from celerybus.notifications.notification import Notification

log = logging.getLogger("celerybus")

SUBJECT, TEXT, HTML = ENDINGS = (".subject.txt", ".txt", ".html")
IMPORTS = (nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)


@dataclass(frozen=True, repr=False)  # it holds revealed secrets
class Rendered:
    subject: str
    text: str | None
    html: str | None
    locale: str | None = None  # of the translation that was used


class _Environment(jinja2.Environment):
    folder: Path
    translation: str | None = None

    def join_path(self, template: str, parent: str) -> str:
        return nearest(self.folder, self.translation, template, parent)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """`order.items` is the order's items, where Jinja would give the dict's method."""
        if isinstance(obj, dict) and attribute in obj:
            return obj[attribute]
        return super().getattr(obj, attribute)


class Templates:
    def __init__(self, folder: str | PathLike[str], *, filters: Mapping[str, Any] | None = None) -> None:
        if not isinstance(folder, str | PathLike):
            raise BusError(f"templates must be the path of a folder, not {folder!r}.")
        self.folder = Path(folder).absolute()
        self.environment = _Environment(
            loader=jinja2.FileSystemLoader(self.folder, encoding="utf-8-sig"),  # it refuses ".." in a name
            autoescape=lambda name: not (name or "").endswith(TEXT),
            undefined=jinja2.StrictUndefined,
            keep_trailing_newline=True,
        )
        self.environment.folder = self.folder
        self.environment.filters.update(filters or {})
        self._overlays: dict[str, _Environment] = {}

    @classmethod
    def of(cls, templates: "Templates | str | PathLike[str]") -> "Templates":
        return templates if isinstance(templates, Templates) else cls(templates)

    def render_for(self, notification: Notification) -> Rendered:
        if notification.locale is None:  # an application's own `render` need not take one
            return self.render(notification.template, notification.data)
        return self.render(notification.template, notification.data, notification.locale)

    def render(self, name: str, data: Mapping[str, Any], locale: str | None = None) -> Rendered:
        """All of its parts come from one translation, or all from the default."""
        if locale := checked_locale(locale):
            data = {"locale": locale, **data}
        translation, folder = self._translation(name, locale)
        subject, text, html = (self._render(folder + name + ending, data, translation) for ending in ENDINGS)
        if subject is None and text is None and html is None:
            hint = did_you_mean(name, _names(self._files()))
            raise PermanentError(f"There is no template {name!r} in {self.folder}.{hint}")
        if subject is None:
            raise PermanentError(_no_subject(name))
        if text is None and html is None:
            raise PermanentError(_no_body(name))
        return Rendered(" ".join(subject.split()), text, html, translation)

    def check(self) -> list[str]:
        """What is wrong with the templates, as far as that shows without data."""
        if not self.folder.is_dir():
            return [f"The template folder {self.folder} does not exist."]
        files, problems = self._files(), []
        shared: set[str] = set()
        for file in files:
            try:
                self.environment.get_template(file)
                tree = self.environment.parse((self.folder / file).read_text("utf-8-sig"))
            except (jinja2.TemplateError, UnicodeError, OSError) as error:
                problems.append(f"The template {file!r} does not compile: {_describe(error)}")
                continue
            shared.update(filter(None, find_referenced_templates(tree)))
            for node in tree.find_all(IMPORTS):
                used = getattr(getattr(node, "template", None), "value", None)
                needed = isinstance(used, str) and not getattr(node, "ignore_missing", False)
                found = nearest(self.folder, locale_of(file), str(used), file)
                if needed and not (self.folder / found.lstrip("/")).is_file():
                    problems.append(f"The template {file!r} uses {used!r}, which does not exist.")
        mails = [file for file in files if shared.isdisjoint({file, untranslated(file)}) and "/_" not in f"/{file}"]
        problems += filter(None, (_lack(name, files) for name in _names(mails)))
        return problems + self._check_translations(mails)

    def _check_translations(self, files: Sequence[str]) -> list[str]:
        translated = [file for file in files if untranslated(file) != file]
        problems = [
            f"No locale leads to the folder {folder!r}. Name it as in '{LOCALES}de' or '{LOCALES}de-CH'."
            for folder in sorted({file.removesuffix(untranslated(file)) for file in translated if not locale_of(file)})
        ]
        return problems + [
            f"The template {name!r} has no default for other locales: add {untranslated(name) + SUBJECT!r}."
            for name in _names(translated)
            if name + SUBJECT in files and untranslated(name) + SUBJECT not in files
        ]

    def _translation(self, name: str, locale: str | None) -> tuple[str | None, str]:
        """The nearest locale that has a subject and a body, and its folder."""
        for translation, folder in folders_for(locale):
            if files := [file for ending in ENDINGS if self._exists(file := folder + name + ending)]:
                if not (lack := _lack(folder + name, files)):
                    return translation, folder
                log.warning("%s Until then that translation is not used.", lack)
        return None, ""

    def _exists(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def _environment_for(self, translation: str | None) -> _Environment:
        """Each translation has its own, in which layouts are sought among its files first."""
        if translation is None:
            return self.environment
        if translation not in self._overlays:
            overlay = self.environment.overlay()
            overlay.translation = translation
            self._overlays[translation] = overlay
        return self._overlays[translation]

    def _files(self) -> list[str]:
        return self.environment.list_templates(
            filter_func=lambda file: file.endswith(ENDINGS) and "/." not in f"/{file}"
        )

    def _render(self, file: str, data: Mapping[str, Any], translation: str | None) -> str | None:
        template = None
        try:
            template = self._environment_for(translation).get_template(file)
            return template.render(revealed(data))
        except Exception as error:
            if template is None and isinstance(error, jinja2.TemplateNotFound):
                return None
            if template is None and isinstance(error, OSError):
                raise  # the disk may do better on the next attempt
            problem = quotable(_describe(error), data)
        # Raised out here, so that it keeps no link to an error that may quote a secret.
        raise PermanentError(f"The template {file!r} cannot be rendered: {problem}")


def _lack(name: str, files: Sequence[str]) -> str | None:
    if name + SUBJECT not in files:
        return _no_subject(name)
    return None if name + TEXT in files or name + HTML in files else _no_body(name)


def _names(files: list[str]) -> list[str]:
    return sorted({file.removesuffix(next(filter(file.endswith, ENDINGS))) for file in files})


def _describe(error: Exception) -> str:
    if isinstance(error, jinja2.TemplateSyntaxError):
        return f"{error.message} ({error.name}, line {error.lineno})"
    return f"{type(error).__name__}: {error}"


def _no_subject(name: str) -> str:
    return f"The template {name!r} has no subject: add {name + SUBJECT!r}."


def _no_body(name: str) -> str:
    return f"The template {name!r} has no body: add {name + TEXT!r} or {name + HTML!r}."
