"""Stored text as a person would read it, with its escapes and encodings undone."""

import re
import unicodedata
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from html import unescape
from urllib.parse import unquote

# With any number of backslashes, since JSON and reprs end up inside one another.
_ESCAPE = re.compile(r"\\+(?:(u[0-9a-fA-F]{4}|U000[0-9a-f]{5})|(x[0-9a-fA-F]{2}(?:\\+x[0-9a-fA-F]{2})*)|([bfnrt])|)")
_ENCODED = re.compile(r'"\$(bytes|text|int)":"([\w+/=-]+)"')  # tags of `payloads`


def readings(stored: str) -> Iterator[str]:
    text = _unescaped(stored)
    yield text
    if "%" in text:
        yield _unescaped(unquote(unquote(text)))  # twice, for a link within a link
    if "&" in text:
        with suppress(ValueError):  # a number too long for a character
            yield plain(unescape(text))
    for tag, content in _ENCODED.findall(stored) if '"$' in stored else ():
        with suppress(ValueError):
            yield from readings(str(int(content, 16)) if tag == "int" else b64decode(content).decode(errors="replace"))


def plain(text: str) -> str:
    """An accent may be stored apart from its letter."""
    return text if text.isascii() else unicodedata.normalize("NFKC", text)


def _unescaped(text: str) -> str:
    if "\\" not in text:
        return plain(text)
    halves = _ESCAPE.sub(_meant, text)  # JSON writes a rare letter as two escapes
    return plain(halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace"))


def _meant(escape: re.Match[str]) -> str:
    code, octets, control = escape.groups()
    if code:
        return chr(int(code[1:], 16))
    if not octets:
        return " " if control else ""
    raw = bytes.fromhex(re.sub(r"[\\x]", "", octets))
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")
