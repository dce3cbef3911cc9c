"""What the package raises for bad input or settings."""

from collections.abc import Iterable
from difflib import get_close_matches

from pydantic import ValidationError


class BusError(Exception):
    """Bad input or settings. The message names the cause, and nothing was written."""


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
