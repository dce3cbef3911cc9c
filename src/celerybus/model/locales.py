"""Locales, in one spelling however they were typed."""

import re

from celerybus.model.errors import BusError

# A language tag, or POSIX's spelling of one with its encoding and modifier.
_LOCALE = re.compile(
    r"(?P<tag>[a-z]{2,3}([-_][a-z\d]{1,8}){0,5})(\.[a-z\d-]{1,20})?(@(?P<modifier>[a-z]{1,20}))?",
    re.ASCII | re.IGNORECASE,
)
_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl"}


def checked_locale(value: object) -> str | None:
    """`de_CH`, `DE-ch` and `de_CH.UTF-8` are `de-CH`. A blank is no locale. The result is safe in a path."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    if not (found := isinstance(value, str) and _LOCALE.fullmatch(value.strip())):
        raise BusError(f"locale must be one language tag, such as 'de' or 'de-CH', not {value!r:.80}.")
    language, *rest = re.split("[-_]", found["tag"].lower())
    if script := _SCRIPTS.get((found["modifier"] or "").lower()):
        rest.insert(0, script)
    return "-".join([language, *map(_cased, rest)])


def fallbacks(locale: str | None) -> list[str]:
    """The locale, and then each wider one: `zh-Hant-TW`, `zh-Hant`, `zh`."""
    parts = locale.split("-") if locale else []
    return ["-".join(parts[:length]) for length in range(len(parts), 0, -1)]


def _cased(part: str) -> str:
    """A region has two letters, and a script four."""
    if not part.isalpha():
        return part
    return part.upper() if len(part) == 2 else part.title() if len(part) == 4 else part
