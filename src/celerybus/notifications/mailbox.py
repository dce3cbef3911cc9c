"""One mail address with its display name."""

import re
from contextlib import suppress
from dataclasses import dataclass
from email.errors import MessageError
from email.header import decode_header, make_header

import idna

from celerybus.model.errors import BusError

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
NAMED = re.compile(r'(?:"(?P<quoted>(?:[^"\\]|\\.)*)" *|(?P<bare>.*))<(?P<address>[^<>]*)>')
ANOTHER_ADDRESS = re.compile(r"[^\s@]@[^\s@]+\s*[,;>]")  # in a name without quotes: the text is a list
ENCODED_WORDS = re.compile(r"(=\?[\w-]+\?[bq]\?[^\s?]*\?= *)+", re.ASCII | re.IGNORECASE)
ENCODED_WORD = re.compile(r"=\?[^?]*\?[bq]\?", re.IGNORECASE)  # its start. Mail libraries decode it, wherever it is
LOCAL_PART = re.compile(r'[^\s()<>\[\]:;@\\,"]+')


@dataclass(frozen=True)
class Mailbox:
    name: str
    local_part: str
    domain: str  # in ASCII

    @classmethod
    def parse(cls, text: object, what: str) -> "Mailbox":
        refusal = BusError(f"{what} must be one address, as in 'Ann <ann@example.com>', not {text!r:.520}.")
        if not isinstance(text, str) or len(text) > 500 or CONTROL.search(address := text.strip()):
            raise refusal
        name = ""
        if named := NAMED.fullmatch(address):
            if ANOTHER_ADDRESS.search(bare := named["bare"] or ""):
                raise refusal
            name = re.sub(r"\\(.)", r"\1", named["quoted"]) if named["quoted"] else _decoded(bare)
            address = named["address"].strip()
        local_part, _, domain = address.rpartition("@")
        if not (LOCAL_PART.fullmatch(local_part) and local_part.isprintable()) or ENCODED_WORD.search(local_part):
            raise refusal
        try:
            return cls(name.strip(), local_part, idna.encode(domain, uts46=True).decode().removesuffix("."))
        except UnicodeError:
            raise refusal from None

    @property
    def address(self) -> str:
        return f"{self.local_part}@{self.domain}"


def _decoded(name: str) -> str:
    """`email.utils.formataddr` gives a name that is encoded already."""
    with suppress(MessageError, LookupError, ValueError):
        if ENCODED_WORDS.fullmatch(name) and not CONTROL.search(text := str(make_header(decode_header(name)))):
            return text
    return name
