"""Options that several commands share, and values as people type them."""

import re
from collections.abc import Callable
from datetime import datetime
from typing import Any, TypeVar

import click

from celerybus.priorities import Priority

Command = TypeVar("Command", bound=Callable[..., Any])

_UNITS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
    **dict.fromkeys(["d", "day", "days"], 86_400),
    **dict.fromkeys(["w", "week", "weeks"], 604_800),
}
_PART = re.compile(r"([0-9]+(?:\.[0-9]+)?) *([a-z]+) *")


def length(text: str) -> float:
    """90, 90s, 15m, 1h30m or "2 days", as seconds."""
    text = text.strip().lower()
    text += "s" if re.fullmatch(r"[0-9.]+", text) else ""
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        raise ValueError("Give a length of time, such as 90s, 15m, 1h30m or 7d.")
    return sum(float(number) * _UNITS[unit] for number, unit in parts)


def time(text: str) -> float | datetime:
    """How long ago, or a date and time, which is local unless it says otherwise."""
    try:
        return length(text.strip().removesuffix("ago"))
    except ValueError:
        try:
            return datetime.fromisoformat(re.sub(r" ?UTC$", "Z", text.strip())).astimezone()
        except (ValueError, OverflowError):
            raise ValueError("Give how long ago, such as 15m or 2d, or a time such as '2030-01-31 14:00'.") from None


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
