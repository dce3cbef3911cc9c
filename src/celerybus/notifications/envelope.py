"""A mail's own sender, reply-to, copies and headers: checked when it is logged, and again when it is sent."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import SecretStr

from celerybus.model.errors import BusError
from celerybus.notifications.mailbox import CONTROL, ENCODED_WORD, Mailbox

OPTIONS = ("sender", "reply_to", "cc", "bcc", "headers")

MOST_COPIES = 49  # with `to`, the 50 recipients that providers commonly allow
MOST_HEADERS = 50
LONGEST_VALUE = 4000
LONGEST_WORD = 900  # a header can be folded only at a space, and a line of mail has at most 998 characters

_NAME = re.compile(r"[A-Za-z\d][\w.-]{0,59}", re.ASCII)
_SET_BY_OPTION = {"from": "sender", "sender": "sender", "to": "to", "cc": "cc", "bcc": "bcc", "reply-to": "reply_to"}
_RESERVED = re.compile(r"subject|date|message-id|mime-version|return-path|received|(content|resent)-.*")
_LINKS = re.compile(r"<[a-z]+:[!-;=?-~]+>( *, *<[a-z]+:[!-;=?-~]+>)*", re.ASCII | re.IGNORECASE)


def checked_envelope(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of notify's options that are a mail's own, without the empty ones."""
    envelope: dict[str, Any] = {
        "sender": _address(options.get("sender"), "sender"),
        "reply_to": _address(options.get("reply_to"), "reply_to"),
        "cc": _addresses(options.get("cc", ()), "cc"),
        "bcc": _addresses(options.get("bcc", ()), "bcc"),
        "headers": checked_headers(options.get("headers", {})),
    }
    if len(envelope["cc"]) + len(envelope["bcc"]) > MOST_COPIES:
        raise BusError(f"cc and bcc may have {MOST_COPIES} addresses in all. Send each recipient a mail of their own.")
    return {name: value for name, value in envelope.items() if value}


def not_for_this_channel(channel: str, options: Iterable[str]) -> str:
    return f"The channel {channel} sends no mail, so it takes no {' or '.join(f'{name}=' for name in options)}."


def _address(value: Any, what: str) -> str | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    Mailbox.parse(value, what)
    return str.strip(value)


def _addresses(value: object, what: str) -> list[str]:
    values = [value] if isinstance(value, str) else value
    if not isinstance(values, list | tuple):
        raise BusError(f"{what} must be an address or a list of them, not {type(value).__name__}.")
    return [address for each in values if (address := _address(each, f"Each of {what}"))]


def checked_headers(headers: object) -> dict[str, str | SecretStr]:
    if not isinstance(headers, Mapping) or len(headers) > MOST_HEADERS:
        raise BusError(f"headers must be a mapping of at most {MOST_HEADERS} names to their text.")
    checked = {_header_name(name): _header_value(name, value) for name, value in headers.items()}
    if len({name.lower() for name in checked}) < len(headers):
        raise BusError("headers has one name twice, in different case.")
    return checked


def _header_name(name: object) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise BusError(f"{name!r:.80} is not a header's name: use at most 60 letters, digits and '-'.")
    if option := _SET_BY_OPTION.get(name.lower()):
        raise BusError(f"The header {name} cannot be given in headers. Use {option}=.")
    if _RESERVED.fullmatch(name.lower()):
        raise BusError(f"The header {name} cannot be given in headers: the channel or the mail server sets it.")
    return name


def _header_value(name: str, value: object) -> str | SecretStr:
    """No message quotes the value, which may be a secret."""
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if not isinstance(text, str) or not 0 < len(text := text.strip()) <= LONGEST_VALUE or CONTROL.search(text):
        raise BusError(f"The header {name} must be one line of text, of 1 to {LONGEST_VALUE:,} characters.")
    if ENCODED_WORD.search(text):  # which may hide a line break
        raise BusError(f"The header {name} must be plain text, with no encoded word (=?...?=).")
    if text.isascii() and max(map(len, re.findall(" *[^ ]+", text))) > LONGEST_WORD:
        raise BusError(f"The header {name} has more than {LONGEST_WORD} characters with no space to fold it at.")
    if name.lower() == "list-unsubscribe" and not _LINKS.fullmatch(text):
        raise BusError(
            f"The header {name} must be percent-encoded URLs in angle brackets, "
            "as in '<https://example.com/stop>, <mailto:stop@example.com>'."
        )
    return SecretStr(text) if isinstance(value, SecretStr) else text
