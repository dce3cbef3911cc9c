"""Email over SMTP. The dialogue is spelt out, because what a failure means depends on when it came."""

import re
import smtplib
import ssl
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Any, ClassVar, Self

from pydantic import SecretStr

from celerybus.channels import smtp_replies
from celerybus.channels.errors import SendError
from celerybus.channels.mail import Addresses, compose, message_id
from celerybus.channels.secrets import quotable, revealed
from celerybus.channels.smtp_pool import IdleConnections, hang_up
from celerybus.channels.smtp_recipients import left_out
from celerybus.channels.smtp_replies import Refused
from celerybus.channels.smtp_server import Security, SmtpServer, locate, options_in
from celerybus.channels.templates import Templates
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError
from celerybus.notifications.mailbox import Mailbox
from celerybus.notifications.notification import Accepted, Notification


class SmtpChannel:
    # Providers allow an account only a few connections, so the sends of all workers together are limited.
    default_options: ClassVar[Mapping[str, int]] = {"threads": 4, "concurrency": 8}

    def __init__(
        self,
        host: str,
        port: int | str | None = None,
        *,
        sender: str,
        templates: Templates | str | PathLike[str],
        username: str | None = None,
        password: str | SecretStr | None = None,
        security: Security | None = None,
        timeout: Duration = 30,
        reply_to: str | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self.server = SmtpServer(
            *locate(host, port, security),
            username=username or "",
            password=SecretStr(revealed(password) or ""),
            timeout=seconds(timeout, "timeout", positive=True),
            ssl_context=ssl_context,
        )
        self.templates = Templates.of(templates)
        self._sender = Mailbox.parse(sender, "sender")
        self._reply_to = Mailbox.parse(reply_to, "reply_to") if reply_to else None
        self._idle = IdleConnections()
        weakref.finalize(self, self._idle.close)

    @classmethod
    def from_url(cls, url: str | SecretStr, **options: Any) -> Self:
        """From smtp://user:password@host:587, or smtps:// for implicit TLS. Options override the URL."""
        return cls(**options_in(revealed(url)) | options)

    def __call__(self, notification: Notification) -> str:
        secrets = (notification.data, notification.headers, self.server.password)
        try:
            addresses = Addresses.of(notification, self._sender, self._reply_to)
            rendered = self.templates.render_for(notification)
            message = compose(notification, rendered, addresses)
        except (BusError, UnicodeError) as error:
            raise PermanentError(quotable(str(error), secrets)) from None
        kind: type[Exception]
        try:
            reply, refused = self._send(notification, addresses, message)
            # Some providers replace our Message-ID, and know the message only by the id in their reply.
            theirs = smtp_replies.provider_id(reply)
            provider_id = quotable(theirs, secrets) if theirs else message_id(notification, addresses.sender)
            return Accepted(provider_id, (quotable(each, secrets) for each in refused))
        except Refused as error:
            kind, problem = PermanentError if error.for_good else SendError, str(error)
        except OutcomeUnknown as error:
            kind, problem = OutcomeUnknown, str(error)
        except OSError as error:
            kind, problem = SendError, f"could not be used: {type(error).__name__}: {error}"
        # Raised with no cause: a timeout there would count as doubt, and a reply may quote a secret.
        raise kind(f"The {self.server} {quotable(problem, secrets)}")

    def check(self) -> list[str]:
        return self.templates.check()

    def close(self) -> None:
        """Hang up the connections kept for reuse. A later send opens a new one."""
        self._idle.close()

    def _send(self, notification: Notification, addresses: Addresses, message: bytes) -> tuple[str, list[str]]:
        """Returns the server's last reply, and the copies that it refused."""
        begin = partial(_begin, notification=notification, addresses=addresses, message=message)
        smtp = self._idle.take()
        try:
            if smtp is None or (refused := _resume(smtp, begin)) is None:
                smtp = self.server.connect()
                refused = begin(smtp)
            reply = _hand_over(smtp, message)
        except BaseException as error:
            if smtp and isinstance(error, Refused):
                hang_up(smtp)
            elif smtp:
                smtp.close()
            raise
        self._idle.keep(smtp)
        return reply, refused


def _resume(smtp: smtplib.SMTP, begin: Callable[[smtplib.SMTP], list[str]]) -> list[str] | None:
    """None if a kept connection no longer serves. No content has left yet, so starting afresh is safe."""
    with suppress(OSError, Refused):
        return begin(smtp)
    hang_up(smtp)
    return None


def _begin(smtp: smtplib.SMTP, notification: Notification, addresses: Addresses, message: bytes) -> list[str]:
    """All that comes before the message. Returns the copies that were refused."""
    options = f" SIZE={len(message)}" if smtp.has_extn("size") else ""
    if not (message.isascii() and all(each.address.isascii() for each in addresses.bcc)):
        if not smtp.has_extn("smtputf8"):
            raise Refused("the message", 553, b"an address is not ASCII, and SMTPUTF8 is not offered")
        options += " SMTPUTF8 BODY=8BITMIME"
    _require(smtp, f"MAIL FROM:<{addresses.sender.address}>{options}", 250, "the sender or size")
    refused = []
    for copy in (None, *addresses.copies):
        refused += left_out(notification, copy, *smtp.docmd(f"RCPT TO:<{(copy or addresses.to).address}>"))
    _require(smtp, "DATA", 354, "the message")
    return refused


def _require(smtp: smtplib.SMTP, command: str, expected: int, what: str) -> None:
    code, reply = smtp.docmd(command)
    if code != expected:
        raise Refused(what, code, reply)


def _hand_over(smtp: smtplib.SMTP, message: bytes) -> str:
    # A server drops a message that lacks the final dot, so doubt begins only once this write is through.
    smtp.send(re.sub(rb"(?m)^\.", b"..", message).removesuffix(b"\r\n") + b"\r\n.\r\n")
    try:
        code, reply = smtp.getreply()
    except OSError as error:
        raise OutcomeUnknown(f"got the message and did not answer: {error}") from None
    if 400 <= code < 600:
        raise Refused("the message", code, reply)
    if not 200 <= code < 300:
        raise OutcomeUnknown(f"got the message and answered no SMTP: {reply.decode(errors='replace')}")
    return reply.decode(errors="replace")
