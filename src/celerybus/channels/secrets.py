"""Secrets in a notification's data: whole for the recipient, masked for everyone else."""

import html
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any
from urllib.parse import quote

from pydantic import BaseModel

from celerybus.model.payloads import MASK, SECRETS

LONGEST_QUOTE = 300


def revealed(data: Any) -> Any:
    return _replace(data, lambda secret: secret)


def masked(data: Any) -> Any:
    return _replace(data, lambda secret: MASK)


def quotable(text: str, *holders: object) -> str:
    """Another party's words, fit for an error: one short line, without any secret of the holders."""
    secrets: list[object] = []
    _replace(holders, secrets.append)
    spellings = {spelling for secret in secrets for spelling in _spellings(secret) if spelling}
    if spellings:
        longest_first = sorted(spellings, key=len, reverse=True)
        text = re.sub("|".join(map(re.escape, longest_first)), MASK, text, flags=re.IGNORECASE)
    return printable(" ".join(text.split())[:LONGEST_QUOTE])


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, or that a database would refuse."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def _spellings(secret: object) -> set[str]:
    text = secret.decode(errors="replace") if isinstance(secret, bytes) else str(secret)
    in_json = {json.dumps(text, ensure_ascii=escaped)[1:-1] for escaped in (True, False)}
    return {text, repr(text)[1:-1], html.escape(text), quote(text, safe="", errors="replace"), *in_json}


def _replace(value: Any, replacement: Callable[[Any], object]) -> Any:
    """A copy of the value, made of dicts and lists, with each secret replaced."""
    if isinstance(value, SECRETS):
        return replacement(value.get_secret_value())
    if isinstance(value, BaseModel):
        return _replace(value.model_dump(), replacement)
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: _replace(item, replacement) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_replace(item, replacement) for item in value]
    return value
