"""What the package raises for bad input or settings, and for a run that has no result."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class BusError(Exception):
    """Bad input or settings. The message names the cause, and nothing was written."""


class _NoResult(Exception):
    def __init__(self, message: str, run_id: str, status: str) -> None:
        super().__init__(message, run_id, status)
        self.run_id, self.status = run_id, status

    def __str__(self) -> str:
        return str(self.args[0])


class RunFailed(_NoResult):
    """The run will never succeed. If a step's exception is the reason, that is the `__cause__`."""

    def __init__(self, message: str, run_id: str, status: str, cancelled: bool = False) -> None:
        super().__init__(message, run_id, status)
        self.cancelled = cancelled


class RunPending(_NoResult):
    """The run is not over, and goes on without the caller. `bus.result` waits for it again."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def explain(error: ValidationError) -> str:
    """Pydantic's complaints on one line, without the values, which may be secret."""
    return "; ".join(
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors(include_input=False)
    )
