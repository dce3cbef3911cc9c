"""A user's function that a channel asks for something, such as a seller's secret, before it calls its provider."""

import inspect
from collections.abc import Callable
from typing import Any

from celerybus.context import Context, current
from celerybus.engine.functions import check_signature, is_async
from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError, leaves_doubt
from celerybus.notifications.notification import Notification
from celerybus.store.tables import Kind


class LookupFailed(Exception):
    """In place of an error, such as a timeout, that would suggest that the provider has the notification."""


class Lookup:
    """The function takes `(notification)` or `(notification, ctx)`, and may be `async def`."""

    def __init__(self, function: Callable[..., Any], what: str) -> None:
        self._function, self._what = function, what
        self._is_async = is_async(function)
        self._takes_context = not _can_take_one_argument(function)
        if self._takes_context:
            check_signature(function, what, "notification", "ctx", inside_wrappers=False)

    def __call__(self, notification: Notification) -> Any:
        try:
            return self._call(notification, current.get())
        except Exception as error:
            if not leaves_doubt(error) or isinstance(error, PermanentError):
                raise
            problem = f"The {self._what} failed: {type(error).__name__}: {error}"
        raise LookupFailed(problem)

    def _call(self, notification: Notification, ctx: Context | None) -> Any:
        if ctx is not None and _has_nothing_open(ctx):
            return self._in_own_transaction(notification, ctx)
        if self._is_async or (self._takes_context and (ctx is None or ctx._attempt.is_async)):
            raise BusError(f"The {self._what} needs the bus to call its channel: give that to bus.add_channel.")
        return self._function(*self._arguments(notification, ctx))

    def _in_own_transaction(self, notification: Notification, ctx: Context) -> Any:
        """It ends with the function, so that no connection is held while the provider is called."""
        attempt = ctx._attempt

        def look_up() -> Any:
            found = attempt.call(self._function, self._arguments(notification, ctx))
            attempt.has_returned = False  # the channel has not
            if attempt.transaction is not None and attempt.transaction.touched:
                attempt.checkpoint(lambda connection: None, progressed=False)  # it may have just made the secret
            return found

        return attempt.in_own_transaction(look_up, is_async=self._is_async)

    def _arguments(self, notification: Notification, ctx: Context | None) -> tuple[object, ...]:
        return (notification, ctx) if self._takes_context else (notification,)


def _has_nothing_open(ctx: Context) -> bool:
    """Not so where another handler calls the channel itself, with work of its own that is not yet committed."""
    attempt = ctx._attempt
    return attempt.handler.kind is Kind.CHANNEL and not attempt.is_async and attempt.transaction is None


def _can_take_one_argument(function: Callable[..., Any]) -> bool:
    """A decorator may supply further ones, or pass on whatever it is given."""
    try:
        outer = inspect.signature(function, follow_wrapped=False)
        passes_on = any(each.kind is each.VAR_POSITIONAL for each in outer.parameters.values())
        inner = inspect.signature(function)
        (inner if passes_on and inner.parameters.keys() & {"ctx", "context"} else outer).bind(None)
    except TypeError:
        return False
    except ValueError:  # written in C, as `operator.attrgetter` is
        pass
    return True
