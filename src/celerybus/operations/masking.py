"""The only way out for a stored payload, and so where its secrets are masked."""

import re
from typing import Any

from pydantic_core import from_json, to_json

from celerybus.model import payloads

_URL_PASSWORD = re.compile(r"(://[^/:@]*:)[^/]*@")


def without_password(address: str) -> str:
    return _URL_PASSWORD.sub(rf"\1{payloads.MASK}@", address)


def shown(stored: str | None) -> Any:
    """A stored payload as JSON's own types, without its secrets."""
    if stored is None:
        return None
    try:
        masked = payloads.masked(stored)
    except ValueError:
        return "(unreadable)"
    try:
        return from_json(to_json(payloads.decode(masked), bytes_mode="base64", inf_nan_mode="strings"))
    except Exception:  # JSON has no form for it, so it keeps its tags
        return masked
