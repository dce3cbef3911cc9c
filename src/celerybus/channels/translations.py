"""Where the translations of templates are kept."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from celerybus.model.errors import BusError
from celerybus.model.locales import checked_locale, fallbacks

# Translations have a folder to themselves, so that no locale can name another mail's files.
LOCALES = "locales/"


def folders_for(locale: str | None) -> Iterator[tuple[str, str]]:
    """Each locale that this one falls back to, with each way to spell its folder."""
    for each in fallbacks(locale):
        for spelling in dict.fromkeys([each, each.replace("-", "_"), each.lower(), each.lower().replace("-", "_")]):
            yield each, f"{LOCALES}{spelling}/"


def nearest(root: Path, locale: str | None, file: str, used_by: str) -> str:
    """The translation of a layout or an include, if it has one. A translated layout may extend the wider one."""
    found = [path for _, folder in folders_for(locale) if (root / (path := folder + file.lstrip("/"))).is_file()]
    if used_by in found:
        # Where case does not count, as on a Mac, one file is found under several spellings.
        found = [path for path in found[found.index(used_by) :] if path.lower() != used_by.lower()]
    return found[0] if found else file


def untranslated(file: str) -> str:
    return file.split("/", 2)[2] if file.startswith(LOCALES) and file.count("/") > 1 else file


def locale_of(file: str) -> str | None:
    """That of the folder which the file is in, if a locale leads there."""
    with suppress(BusError):
        locale = checked_locale(file.split("/")[1]) if untranslated(file) != file else None
        if any(file.startswith(folder) for _, folder in folders_for(locale)):
            return locale
    return None
