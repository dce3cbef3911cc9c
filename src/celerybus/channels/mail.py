"""Addresses, and the bytes of an email.

Headers are encoded here and set raw. The standard library's own setter first decodes any `=?...?=` in a
value, which lets users' text smuggle in a line break.
"""

import mimetypes
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from email import policy
from email.header import Header
from email.message import EmailMessage, MIMEPart
from email.utils import format_datetime
from urllib.parse import quote

from celerybus.channels.secrets import revealed
from celerybus.channels.templates import Rendered
from celerybus.model.errors import BusError
from celerybus.notifications.envelope import checked_headers
from celerybus.notifications.mailbox import CONTROL, Mailbox
from celerybus.notifications.notification import Attachment, Notification

LONGEST_LINE = 998
POLICY = policy.SMTPUTF8.clone(cte_type="7bit", refold_source="none")
CONTENT_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+( *;[ -~]{1,500})?", re.ASCII)


@dataclass(frozen=True)
class Addresses:
    """Nobody is among the recipients twice."""

    sender: Mailbox
    to: Mailbox
    reply_to: Mailbox | None = None
    cc: tuple[Mailbox, ...] = ()
    bcc: tuple[Mailbox, ...] = ()

    @classmethod
    def of(cls, notification: Notification, sender: Mailbox, reply_to: Mailbox | None) -> "Addresses":
        """`sender` and `reply_to` are the channel's, for a mail that has none of its own."""
        to = Mailbox.parse(notification.to, "to")
        seen = {to.address.lower()}

        def unseen(texts: Sequence[str], what: str) -> Iterator[Mailbox]:
            for mailbox in (Mailbox.parse(text, what) for text in texts):
                if mailbox.address.lower() not in seen:
                    seen.add(mailbox.address.lower())
                    yield mailbox

        return cls(
            Mailbox.parse(notification.sender, "sender") if notification.sender else sender,
            to,
            Mailbox.parse(notification.reply_to, "reply_to") if notification.reply_to else reply_to,
            tuple(unseen(notification.cc, "cc")),
            tuple(unseen(notification.bcc, "bcc")),
        )

    @property
    def copies(self) -> tuple[Mailbox, ...]:
        return self.cc + self.bcc


def further_headers(notification: Notification, rendered: Rendered) -> dict[str, str]:
    own: dict[str, str] = revealed(checked_headers(notification.headers))
    usual = {"Auto-Submitted": "auto-generated"}  # no out-of-office replies
    if rendered.locale:
        usual["Content-Language"] = rendered.locale
    replaced = {name.lower() for name in own}
    return {name: value for name, value in usual.items() if name.lower() not in replaced} | own


def message_id(notification: Notification, sender: Mailbox) -> str:
    """The same on every attempt, so that a mailbox can drop a resend."""
    return f"<{quote(notification.id, safe='')}@{sender.domain}>"


def compose(notification: Notification, rendered: Rendered, addresses: Addresses) -> bytes:
    message = EmailMessage(POLICY)
    subject = CONTROL.sub(" ", rendered.subject)
    for field, mailboxes in (
        ("From", [addresses.sender]),
        ("To", [addresses.to]),
        ("Cc", addresses.cc),
        ("Reply-To", [addresses.reply_to] if addresses.reply_to else []),
    ):
        if mailboxes:
            message.set_raw(field, ",\n ".join(_spelt(mailbox, field) for mailbox in mailboxes))
    message.set_raw("Subject", subject if _plain(subject) else _encoded(subject, "Subject"))
    message.set_raw("Date", format_datetime(notification.created_at))
    message.set_raw("Message-ID", message_id(notification, addresses.sender))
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
    for name, value in further_headers(notification, rendered).items():
        message.set_raw(name, _folded(value, name) if value.isascii() else _encoded(value, name))
    return message.as_bytes()


def _spelt(mailbox: Mailbox, field: str) -> str:
    if not mailbox.name:
        return mailbox.address
    if _plain(mailbox.name):
        return f'"{mailbox.name}" <{mailbox.address}>'
    return f"{_encoded(mailbox.name, field)}\n <{mailbox.address}>"


def _folded(text: str, field: str) -> str:
    """Only where a line would be too long, and only before a space, so that a URL stays whole."""
    room = LONGEST_LINE - len(f"{field}: ")
    return "\n".join(re.findall(rf".{{0,{room - 1}}}[^ ](?= |$)", text))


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


def _plain(text: str) -> bool:
    """Whether the text can stand in a header as it is, between quotes too."""
    return text.isascii() and len(text) <= 500 and not re.search(r'=\?|["\\]', text)
