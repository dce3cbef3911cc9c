"""Locales, in one spelling however they were typed."""

import re

from celerybus.model.errors import BusError

# A language tag, or POSIX's spelling of one with its encoding and modifier.
_LOCALE = re.compile(
    r"(?P<tag>[a-z]{2,3}([-_][a-z\d]{1,8}){0,5})(\.[a-z\d-]{1,20})?(@(?P<modifier>[a-z]{1,20}))?",
    re.ASCII | re.IGNORECASE,
)
_SCRIPTS = {"latin": "Latn", "cyrillic": "Cyrl"}
_CHINESE_SCRIPTS = {"CN": "Hans", "SG": "Hans", "TW": "Hant", "HK": "Hant", "MO": "Hant"}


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
    """The locale, and then each wider one: `sr-Latn-RS`, `sr-Latn`, `sr`."""
    parts = locale.split("-") if locale else []
    wider = ["-".join(parts[:length]) for length in range(len(parts), 0, -1)]
    # Chinese is named by its region or by its script, and plain `zh` may be in the other script.
    for region, script in _CHINESE_SCRIPTS.items():
        alike = [f"zh-{script}-{region}", f"zh-{region}"]
        if named := [each for each in wider if each in alike]:
            return list(dict.fromkeys([*wider[: wider.index(named[0]) + 1], *alike, f"zh-{script}", "zh"]))
    return wider


def _cased(part: str) -> str:
    """A region has two letters, and a script four."""
    if not part.isalpha():
        return part
    return part.upper() if len(part) == 2 else part.title() if len(part) == 4 else part
