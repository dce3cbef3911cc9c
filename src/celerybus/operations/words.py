"""Numbers and durations, as a person would say them."""


def several(number: int, noun: str, *, at_least: bool = False) -> str:
    plural = f"{noun[:-1]}ies" if noun.endswith("y") else f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{number:,}{'+' * at_least} {noun if number == 1 else plural}"


def span(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    for limit, size, unit in ((120, 1, "s"), (7200, 60, "min"), (172_800, 3600, "h")):
        if seconds < limit:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds // 86_400:.0f} days"


def listed(names: list[str], most: int = 5) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def one_line(text: str, most: int = 200) -> str:
    """For an error, whose later lines may be all that tells it from another."""
    line = " ".join(text.split())
    return line if len(line) <= most else f"{line[: most - 1]}…"


def changed(verb: str, done: int, counted: int, noun: str = "delivery") -> str:
    """What a change did, and that the rest of what was counted was left alone."""
    if not done:
        return "Nothing was changed: that work has moved on."
    rest = f" The other {counted - done:,} had moved on, and stayed untouched." if counted > done else ""
    return f"{verb} {several(done, noun)}.{rest}"


def left_out(held_runs: int) -> str:
    return f"This leaves out {several(held_runs, 'run')} with a step in doubt. Decide on each by itself."
