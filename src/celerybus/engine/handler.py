"""What the delivery layer needs to know of a subscriber, channel, job or workflow."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from sqlalchemy import Connection

from celerybus.model.causes import Cause
from celerybus.model.errors import BusError
from celerybus.model.options import Common, Retry
from celerybus.store.handlers import Description
from celerybus.store.tables import Kind

if TYPE_CHECKING:
    from celerybus.engine.attempt import Attempt


# A wrapper that calls one of these runs its coroutine itself.
_RUNNERS = frozenset(
    {"async_to_sync", "run", "run_coroutine_threadsafe", "run_sync", "run_until_complete", "run_until_future"}
)


def is_async(function: Any) -> bool:
    """Through partials, decorators and objects. Where a wrapper hides it, the call's result shows it later."""
    while not inspect.iscoroutinefunction(function):
        called = function if inspect.isroutine(function) else type(function).__call__
        if isinstance(function, partial):
            function = function.func
        elif inspect.iscoroutinefunction(called):
            break
        elif (
            _runs_coroutines(called)
            or (wrapped := getattr(function, "__wrapped__", getattr(called, "__wrapped__", None))) is None
        ):
            return False
        else:
            function = wrapped
    return True


def _runs_coroutines(wrapper: Any) -> bool:
    """Itself, or by a function of its module."""
    names = _names_in(wrapper)
    helpers = (getattr(wrapper, "__globals__", {}).get(name) for name in names)
    return not _RUNNERS.isdisjoint(names.union(*map(_names_in, filter(inspect.isfunction, helpers))))


def _names_in(function: Any) -> set[str]:
    return set(getattr(getattr(function, "__code__", None), "co_names", ()))


def check_signature(function: object, what: str, *parameters: str) -> None:
    if not callable(function):
        raise BusError(f"The {what} must be a function, not {function!r}.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise BusError(f"The {what} must not be a generator: its body would never run.")
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        raise BusError(f"The {what} must take ({', '.join(parameters)}).") from None


def checked_hook(hook: Callable[..., object], what: str, parameter: str) -> Callable[..., object]:
    check_signature(hook, what, parameter)
    if is_async(hook):
        raise BusError(f"The {what} must not be `async def`: it is not awaited.")
    return hook


class Handler(ABC):
    kind: ClassVar[Kind]
    records_each: ClassVar[bool] = False  # whether an attempt's end is recorded before the next one starts

    patterns: Collection[str] = ()

    def __init__(self, function: Callable[..., Any], options: Common) -> None:
        self.function = function
        self.options = options
        self.name = options.name
        self.flow = options.flow
        self.is_async = is_async(function)
        # Set when the handlers are recorded:
        self.id = 0
        self.retry = Retry()

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    @property
    def runs_one_by_one(self) -> bool:
        """Whether a slice's calls are made in turn, not side by side."""
        return not self.is_async or self.flow.batch_size is not None

    def prepare(self, default: Retry) -> None:
        """Called once all packages are imported. Raises a BusError for a mistake that must stop the start."""
        self.retry = default.overridden(self.options.retry)

    def describe(self) -> Description:
        longest_wait = max(self.flow.rate.period if self.flow.rate else 0, self.flow.batch_wait) or None
        return Description(self.kind, self.name, self.options.aliases, self.options.priority, longest_wait=longest_wait)

    @abstractmethod
    def load(self, connection: Connection, subjects: list[int]) -> Sequence[Sequence[Any]]:
        """What `run` needs of each subject, with the subject first. It becomes `attempt.work`."""

    @abstractmethod
    def run(self, attempt: "Attempt") -> None:
        """Returning commits. For an async handler this runs in a greenlet on the event loop."""

    @abstractmethod
    def identify(self, work: Any) -> dict[str, str | None]:
        """The ids for an attempt's log line, `event_id` among them."""

    def cause_of(self, work: Any) -> Cause:
        """What led to this work, for whatever it goes on to emit, send or start."""
        return Cause.load(work.cause)

    def stored_texts(self, work: Any) -> Iterator[str]:
        """The payloads whose secrets must be kept out of errors."""
        yield from ()


class Registry:
    def __init__(self) -> None:
        self._by_name: dict[tuple[Kind, str], Handler] = {}
        self._by_function: dict[int, Handler] = {}

    def __iter__(self) -> Iterator[Handler]:
        return iter(dict.fromkeys(self._by_name.values()))

    def get(self, kind: Kind, name: str) -> Handler | None:
        return self._by_name.get((kind, name))

    def of_function(self, function: object) -> Handler | None:
        return self._by_function.get(id(function))

    def add(self, handler: Handler) -> None:
        names = (handler.name, *handler.options.aliases)
        for name in names:
            if other := self.get(handler.kind, name):
                raise BusError(
                    f"Two {handler.kind}s are named {name!r}: {_place(other)} and {_place(handler)}. "
                    "Give one of them another name=."
                )
        self._by_name.update({(handler.kind, name): handler for name in names})
        self._by_function[id(handler.function)] = handler


def _place(handler: Handler) -> str:
    function = handler.function
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"
