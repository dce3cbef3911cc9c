"""The data that is given to `emit`, as arguments or on standard input. No error quotes it, since it may be secret."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

from celerybus.model.errors import BusError

_FIELD = re.compile(r"(?P<name>[\w$@][\w$@.-]*)(?P<sign>:?=)(?P<value>.*)", re.DOTALL)
_CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e"
_QUOTES = f"'\"{_CURLY_QUOTES}"
_EXAMPLE = """'{"id": "1042"}'"""


def payload_of(arguments: Sequence[str]) -> dict[str, Any]:
    """Later arguments override earlier ones, so a field can amend a file."""
    payload: dict[str, Any] = {}
    named = []
    for argument in arguments:
        if field := _FIELD.fullmatch(argument):
            name, value = field["name"], field["value"]
            payload[name] = _text(name, value) if field["sign"] == "=" else _json(os.fsencode(value))
            named.append((name, value))
        elif argument == "-":
            payload |= _object(sys.stdin.buffer.read())
        elif argument.lstrip(f"\ufeff \t\r\n{_QUOTES}").startswith(("{", "[")):
            payload |= _object(os.fsencode(argument))
        else:
            raise BusError(f"Give the data as FIELD=TEXT with a plain name, or as a JSON object such as {_EXAMPLE}.")
    _without_repeats(named)
    return payload


def _text(name: str, value: str) -> str:
    if len(value) > 1 and value[0] in _QUOTES and value[-1] in _QUOTES:
        problem = "is in quotes that the shell did not remove"
    elif value.endswith("\r"):
        problem = "ends in a carriage return, as the lines of a script saved on Windows do"
    else:
        return value
    raise BusError(f"The value of {name} {problem}. If that is meant, give it as {name}:=JSON.")


def _object(source: bytes) -> dict[str, Any]:
    if not source.strip():
        raise BusError(f"Standard input is empty. It must hold a JSON object such as {_EXAMPLE}.")
    value = _json(source)
    if isinstance(value, list):
        raise BusError(f"The data is a JSON array. An event takes one object, such as {_EXAMPLE}.")
    if not isinstance(value, dict):
        found = "text in quotes" if isinstance(value, str) else "a single value"
        raise BusError(f"The data is {found}. An event takes a JSON object, such as {_EXAMPLE}.")
    return value


def _json(source: bytes) -> Any:
    """Given bytes, `json` reads UTF-8, UTF-16 and UTF-32, with or without a byte order mark."""
    try:
        return json.loads(source, object_pairs_hook=_without_repeats)
    except UnicodeDecodeError:
        raise BusError("The data is not in UTF-8 or UTF-16. Save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        raise BusError(f"The data is not valid JSON: {error}.{_advice(error)}") from None
    except (ValueError, RecursionError) as error:
        raise BusError(f"The data is not valid JSON: {error}.") from None


def _advice(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 1]
    if error.doc.lstrip().startswith(tuple(_QUOTES)):
        return " Remove the quotes around it."
    if found and found in f"'{_CURLY_QUOTES}":
        return ' JSON takes only straight double quotes (").'
    if found == "{" and error.msg == "Extra data":
        return " An event takes one object."
    return ""


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, times in Counter(name for name, _ in pairs).items() if times > 1]:
        raise BusError(f"The field {repeated[0]!r:.80} is given twice. For several values, give a JSON array.")
    return dict(pairs)
