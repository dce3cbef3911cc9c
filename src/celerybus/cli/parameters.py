"""Options that several commands share, and values as people type them."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from typing import Any, TypeVar

import click

from celerybus.model import durations
from celerybus.model.priorities import Priority

Command = TypeVar("Command", bound=Callable[..., Any])


def length(text: str) -> float:
    """A duration, as seconds."""
    seconds = durations.parse(text)
    if not 0 <= seconds <= durations.LONGEST:
        raise ValueError("Give a length of time from 0s to 100 years.")
    return seconds


def age(text: str) -> float:
    """How far back a command reaches. A bare 30 may well mean days, so it needs its unit."""
    seconds = length(text)
    if seconds and not text.strip()[-1].isalpha():
        raise ValueError("Give the length of time with its unit, such as 90s, 15m, 12h or 30d.")
    return seconds


def _date_and_time(text: str) -> datetime | None:
    """It is local unless it says otherwise."""
    with suppress(ValueError, OverflowError):
        if not re.fullmatch(r"[0-9]{9,}", text):  # a Unix time, whose first digits could pass for a date
            return datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text)).astimezone()
    return None


def moment(text: str) -> datetime:
    if (found := _date_and_time(text.strip())) is None:
        raise ValueError("Give a time such as '2030-01-31 14:00', which is local, or '2030-01-31 14:00 UTC'.")
    return found


def time(text: str) -> float | datetime:
    """How long ago, or a date and time."""
    text = text.strip()
    if (found := _date_and_time(text)) is not None:
        return found
    try:
        return age(text.removesuffix("ago"))
    except ValueError as error:
        raise ValueError(f"{error} Or give a time such as '2030-01-31 14:00'.") from None


def level(text: str) -> int:
    if text.upper() in Priority.__members__:
        return Priority[text.upper()].value
    if not text.isdecimal():
        raise ValueError(f"Give {', '.join(each.name.lower() for each in Priority)}, or a number.")
    return int(text)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "json", is_flag=True, help="Print JSON.")
since_option = click.option("--since", type=time, help="How long ago (15m, 2d), or a date and time.")
priority_option = click.option("--priority", type=level, help="critical, high, default, low, lowest, or a number.")
handler_option = click.option(
    "-s", "--subscriber", "--handler", "handler", metavar="NAME", help="A subscriber, channel, job or workflow."
)
confirmation_options = together(
    click.option("-y", "--yes", is_flag=True, help="Do not ask first."),
    click.option("--dry-run", is_flag=True, help="Only say how many it would touch."),
)
