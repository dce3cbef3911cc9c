"""A folder of Jinja templates: NAME.subject.txt, with NAME.txt, NAME.html or both."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.meta import find_referenced_templates

from celerybus.channels.secrets import quotable, revealed
from celerybus.model.errors import BusError, did_you_mean
from celerybus.model.outcomes import PermanentError

SUBJECT, TEXT, HTML = ENDINGS = (".subject.txt", ".txt", ".html")
IMPORTS = (nodes.Extends, nodes.Include, nodes.Import, nodes.FromImport)


@dataclass(frozen=True, repr=False)  # it holds revealed secrets
class Rendered:
    subject: str
    text: str | None
    html: str | None


class _Environment(jinja2.Environment):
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
        self.environment.filters.update(filters or {})

    @classmethod
    def of(cls, templates: "Templates | str | PathLike[str]") -> "Templates":
        return templates if isinstance(templates, Templates) else cls(templates)

    def render(self, name: str, data: Mapping[str, Any]) -> Rendered:
        subject, text, html = (self._render(name + ending, data) for ending in ENDINGS)
        if subject is None and text is None and html is None:
            hint = did_you_mean(name, _names(self._files()))
            raise PermanentError(f"There is no template {name!r} in {self.folder}.{hint}")
        if subject is None:
            raise PermanentError(_no_subject(name))
        if text is None and html is None:
            raise PermanentError(_no_body(name))
        return Rendered(" ".join(subject.split()), text, html)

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
                if needed and not (self.folder / str(used).lstrip("/")).is_file():
                    problems.append(f"The template {file!r} uses {used!r}, which does not exist.")
        for name in _names([file for file in files if file not in shared and "/_" not in f"/{file}"]):
            if name + SUBJECT not in files:
                problems.append(_no_subject(name))
            elif name + TEXT not in files and name + HTML not in files:
                problems.append(_no_body(name))
        return problems

    def _files(self) -> list[str]:
        return self.environment.list_templates(
            filter_func=lambda file: file.endswith(ENDINGS) and "/." not in f"/{file}"
        )

    def _render(self, file: str, data: Mapping[str, Any]) -> str | None:
        template = None
        try:
            template = self.environment.get_template(file)
            return template.render(revealed(data))
        except Exception as error:
            if template is None and isinstance(error, jinja2.TemplateNotFound):
                return None
            if template is None and isinstance(error, OSError):
                raise  # the disk may do better on the next attempt
            problem = quotable(_describe(error), data)
        # Raised out here, so that it keeps no link to an error that may quote a secret.
        raise PermanentError(f"The template {file!r} cannot be rendered: {problem}")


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
