"""Numbers, times and payloads as people read them."""

import json
from datetime import UTC, datetime

_UNITS = ((86_400, "d"), (3_600, "h"), (60, "min"), (1, "s"), (0.001, "ms"))
_TONES = {
    "good": {"done", "sent", "succeeded", "live"},
    "bad": {"failed", "failing", "crashed", "held", "unknown", "error"},
    "warn": {"retrying", "interrupted", "undone", "compensating", "compensated", "expired", "paused", "warning"},
    "busy": {"waiting", "running", "pending", "sending", "scheduled", "sleeping", "blocked", "started"},
}


def number(value: float) -> str:
    return f"{value:,.0f}"


def compact(value: float) -> str:
    value = float(f"{value:.3g}")  # rounding may carry it into the next unit
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.3g}{suffix}"
    return f"{value:.3g}"


def span(seconds: float | None) -> str:
    if seconds is None:
        return ""
    size, unit = next((each for each in _UNITS if seconds >= each[0]), _UNITS[-1])
    amount = seconds / size
    return f"{round(amount, 1 if amount < 10 else 0):g} {unit}"


def relative(moment: datetime) -> str:
    seconds = (datetime.now(UTC) - moment).total_seconds()
    if abs(seconds) < 1:
        return "now"
    size, unit = next(each for each in _UNITS if abs(seconds) >= each[0])
    length = f"{int(abs(seconds) // size)} {unit}"
    return f"{length} ago" if seconds > 0 else f"in {length}"


def exact(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"[:-3] + " UTC"


def as_json(value: object, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)


def in_brief(data: object) -> str:
    """A payload on one line."""
    if isinstance(data, dict):
        return ", ".join(
            f"{name}: {value if isinstance(value, str) else as_json(value)}" for name, value in data.items()
        )[:200]
    return "" if data is None else as_json(data)[:200]


def short(text: str, most: int = 40) -> str:
    """For a cell of a table. Long ids and addresses tend to differ at their ends."""
    return text if len(text) <= most else f"{text[: most - 13]}…{text[-12:]}"


def tone(state: str) -> str:
    """The class that colours a state, a status or an outcome."""
    return next((name for name, states in _TONES.items() if state in states), "plain")
