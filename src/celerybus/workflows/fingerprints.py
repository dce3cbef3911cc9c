"""Tells whether a call of a step is the one that was recorded, perhaps by another process or an earlier deploy."""

import inspect
import sys
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from celerybus.model import payloads
from celerybus.model.errors import BusError
from celerybus.model.names import digest
from celerybus.model.payloads import identity
from celerybus.workflows.typed import PLAIN, name_of

_SCRIPT = ("__main__", "__mp_main__")  # a script's name in its own process, and in one that it has spawned
_SHORTER = "-"  # marks an identity that leaves out last arguments which equal their defaults


class Arguments:
    """Those that cannot be stored count by their type, and secrets not at all."""

    def __init__(self, function: Callable[..., Any] | None = None, args: tuple[Any, ...] = ()) -> None:
        self.function, self._args = function, args
        self._bound = (*function.args, *function.keywords.values()) if isinstance(function, partial) else ()
        self.exact = self._digest(args, _as_it_is) if function else ""

    @property
    def identities(self) -> list[str]:
        """Digests that outlast changes to the arguments' models, also of the call as older code may make it."""
        if self.function is None:
            return []
        whole, *shorter = map(self._identities, self._without_added_parameters())
        return whole + [_SHORTER + each for identities in shorter for each in identities]

    def match(self, exact: str, identities: str | None) -> bool:
        if exact == self.exact:
            return True
        recorded = set((identities or "").split())
        return any(_SHORTER + each in recorded for each in self._identities(self._args)) or any(
            not recorded.isdisjoint(self._identities(args)) or exact in self._earlier_digests(args)
            for args in self._without_added_parameters()
        )

    def _digest(self, args: tuple[Any, ...], form: Callable[[Any], object]) -> str:
        return digest(*[_text(argument, form) for argument in (*self._bound, *args)])

    def _identities(self, args: tuple[Any, ...]) -> list[str]:
        if args is self._args and PLAIN.issuperset(map(type, (*self._bound, *args))):
            return [self.exact[:16]]  # every form of these is the same
        forms = (partial(identity.as_given, keep_made=False), identity.without_defaults, identity.in_full)
        return sorted({self._digest(args, form)[:16] for form in forms})

    def _earlier_digests(self, args: tuple[Any, ...]) -> Iterator[str]:
        """For a step that was recorded without identities, or whose model has been renamed as well."""
        texts = [_text(argument, _as_it_is) for argument in (*self._bound, *args)]
        storable = {
            position: argument
            for position, argument in enumerate((*self._bound, *args))
            if texts[position] != type(argument).__name__
        }
        for form in identity.earlier_forms(storable):
            yield digest(*(_text(form[at], _as_it_is) if at in form else text for at, text in enumerate(texts)))

    def _without_added_parameters(self) -> Iterator[tuple[Any, ...]]:
        """To pass a new parameter its default is to make the same call as before."""
        args = self._args
        yield args
        if self.function is None or _has_no_defaults(self.function):  # which saves reading its signature
            return
        parameters = list(inspect.signature(self.function).parameters.values())[1:]
        while 0 < len(args) <= len(parameters):
            default = parameters[len(args) - 1].default
            if default is inspect.Parameter.empty or _text(args[-1], _as_it_is) != _text(default, _as_it_is):
                return
            args = args[:-1]
            yield args


def _has_no_defaults(function: object) -> bool:
    return inspect.isfunction(function) and not function.__defaults__ and not function.__dict__


def _as_it_is(value: object) -> object:
    return value


def _text(argument: object, form: Callable[[Any], object]) -> str:
    if type(argument) is int and argument.bit_length() < 64:  # as in every form
        return str(argument)
    if isinstance(argument, Iterator):  # reading it would leave nothing for the step
        return type(argument).__name__
    try:
        return payloads.masked(payloads.encode(form(argument)))
    except BusError:
        return type(argument).__name__


def whole_text(args: tuple[Any, ...]) -> str | None:
    """None if one of them counts only by its type."""
    texts = [_text(argument, _as_it_is) for argument in args]
    return None if any(text == type(each).__name__ for text, each in zip(texts, args, strict=True)) else ",".join(texts)


def sources(function: Callable[..., Any]) -> list[str]:
    """Tells two functions of one name apart: by their module, and lambdas by what they call.

    The first is the one to record. The others are the same module's when it is run as a script, or imported.
    """
    function = function.func if isinstance(function, partial) else function
    calls = function.__code__.co_names if name_of(function) == "<lambda>" else ()
    return _sources(getattr(function, "__module__", None), calls)


@lru_cache(maxsize=4096)
def _sources(module: Any, calls: tuple[str, ...]) -> list[str]:
    modules = [*_SCRIPT, _imported_as(module)] if module in _SCRIPT else [module, *_SCRIPT]
    return [digest(each, calls)[:8] for each in modules]


def _imported_as(script: str) -> str:
    module = sys.modules.get(script)
    spec = getattr(module, "__spec__", None)
    return spec.name if spec else Path(getattr(module, "__file__", script)).stem
