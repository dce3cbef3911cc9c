"""Addresses, and the bytes of an email.

Headers are encoded here and set raw. The standard library's own setter first decodes any `=?...?=` in a
value, which lets users' text smuggle in a line break.
"""

import mimetypes
import re
from contextlib import suppress
from dataclasses import dataclass
from email import policy
from email.errors import MessageError
from email.header import Header, decode_header, make_header
from email.message import EmailMessage, MIMEPart
from email.utils import format_datetime
from urllib.parse import quote

import idna

from celerybus.channels.templates import Rendered
from celerybus.model.errors import BusError
from celerybus.notifications.notification import Attachment, Notification

POLICY = policy.SMTPUTF8.clone(cte_type="7bit", refold_source="none")
CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
NAMED = re.compile(r'(?:"(?P<quoted>(?:[^"\\]|\\.)*)" *|(?P<bare>.*))<(?P<address>[^<>]*)>')
ANOTHER_ADDRESS = re.compile(r"[^\s@]@[^\s@]+\s*[,;>]")  # in a name without quotes: the text is a list
ENCODED_WORDS = re.compile(r"(=\?[\w-]+\?[bq]\?[^\s?]*\?= *)+", re.ASCII | re.IGNORECASE)
LOCAL_PART = re.compile(r'[^\s()<>\[\]:;@\\,"]+')
CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -~]{1,500})?", re.ASCII)


@dataclass(frozen=True)
class Mailbox:
    name: str
    local_part: str
    domain: str  # in ASCII

    @classmethod
    def parse(cls, text: object, what: str) -> "Mailbox":
        refusal = BusError(f"{what} must be one address, as in 'Ann <ann@example.com>', not {text!r}.")
        if not isinstance(text, str) or len(text) > 500 or CONTROL.search(address := text.strip()):
            raise refusal
        name = ""
        if named := NAMED.fullmatch(address):
            if ANOTHER_ADDRESS.search(bare := named["bare"] or ""):
                raise refusal
            name = re.sub(r"\\(.)", r"\1", named["quoted"]) if named["quoted"] else _decoded(bare)
            address = named["address"].strip()
        local_part, _, domain = address.rpartition("@")
        if not (LOCAL_PART.fullmatch(local_part) and local_part.isprintable()):
            raise refusal
        try:
            return cls(name.strip(), local_part, idna.encode(domain, uts46=True).decode().removesuffix("."))
        except UnicodeError:
            raise refusal from None

    @property
    def address(self) -> str:
        return f"{self.local_part}@{self.domain}"

    def header(self, field: str) -> str:
        if not self.name:
            return self.address
        if _plain(self.name):
            return f'"{self.name}" <{self.address}>'
        return f"{_encoded(self.name, field)}\n <{self.address}>"


def message_id(notification: Notification, sender: Mailbox) -> str:
    """The same on every attempt, so that a mailbox can drop a resend."""
    return f"<{quote(notification.id, safe='')}@{sender.domain}>"


def compose(
    notification: Notification, rendered: Rendered, sender: Mailbox, to: Mailbox, reply_to: Mailbox | None
) -> bytes:
    message = EmailMessage(POLICY)
    subject = CONTROL.sub(" ", rendered.subject)
    message.set_raw("From", sender.header("From"))
    message.set_raw("To", to.header("To"))
    if reply_to:
        message.set_raw("Reply-To", reply_to.header("Reply-To"))
    message.set_raw("Subject", subject if _plain(subject) else _encoded(subject, "Subject"))
    message.set_raw("Date", format_datetime(notification.created_at))
    message.set_raw("Message-ID", message_id(notification, sender))
    message.set_raw("Auto-Submitted", "auto-generated")  # no out-of-office replies
    if rendered.text is None:
        message.set_content(rendered.html, subtype="html")
    else:
        message.set_content(rendered.text)
        if rendered.html is not None:
            message.add_alternative(rendered.html, subtype="html")
    if notification.attachments:
        message.make_mixed()
        for attachment in notification.attachments:
            message.attach(_part(attachment))
    return message.as_bytes()


def _part(attachment: Attachment) -> EmailMessage:
    filename = CONTROL.sub(" ", attachment.filename)
    if len(filename.encode()) > 255:
        raise BusError(f"The attachment's name {filename!r} is longer than 255 bytes.")
    guessed, compression = mimetypes.guess_type(filename)
    content_type = attachment.content_type or (None if compression else guessed)
    if content_type and not CONTENT_TYPE.fullmatch(content_type):
        raise BusError(f"The attachment {filename!r} has a bad content type: {content_type!r}.")
    # Base64 keeps every byte, and MIME does not allow it for these two families.
    if not content_type or content_type.lower().startswith(("message/", "multipart/")):
        content_type = "application/octet-stream"
    parameter = f'filename="{filename}"' if _plain(filename) else f"filename*=utf-8''{quote(filename, '')}"
    part = EmailMessage(POLICY)
    MIMEPart.set_content(part, attachment.content, "application", "octet-stream")
    del part["Content-Type"]
    part.set_raw("Content-Type", content_type)
    part.set_raw("Content-Disposition", f"attachment; {parameter}")
    return part


def _encoded(text: str, field: str) -> str:
    """RFC 2047 allows 75 characters to an encoded word, and 76 to its line."""
    return Header(text, "utf-8", 76, field).encode()


def _decoded(name: str) -> str:
    """`email.utils.formataddr` gives a name that is encoded already."""
    with suppress(MessageError, LookupError, ValueError):
        if ENCODED_WORDS.fullmatch(name) and not CONTROL.search(text := str(make_header(decode_header(name)))):
            return text
    return name


def _plain(text: str) -> bool:
    """Whether the text can stand in a header as it is, between quotes too."""
    return text.isascii() and len(text) <= 500 and not re.search(r'=\?|["\\]', text)
