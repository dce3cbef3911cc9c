"""Users' text, made safe for a terminal."""

import json
from typing import Any


def printable(text: str, *, lines: bool = False) -> str:
    """Control characters, which could move the cursor or forge a line, are spelt out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or (lines and each == "\n") else ascii(each)[1:-1] for each in text)


def clipped(text: str | None, most: int = 120) -> str:
    first, more, _ = (text or "").partition("\n")
    return f"{first[: most - 1]}…" if more or len(first) > most else first


def compact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
