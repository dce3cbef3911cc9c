"""Email over SMTP. The dialogue is spelt out, because what a failure means depends on when it came."""

import re
import smtplib
import ssl
import weakref
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from typing import Any, ClassVar, Self

from pydantic import SecretStr

from celerybus.channels import smtp_replies
from celerybus.channels.errors import SendError
from celerybus.channels.mail import Mailbox, compose, message_id
from celerybus.channels.secrets import quotable, revealed
from celerybus.channels.smtp_pool import IdleConnections, hang_up
from celerybus.channels.smtp_server import Security, SmtpServer, locate, options_in
from celerybus.channels.templates import Templates
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError
from celerybus.notifications.notification import Notification

_RECIPIENT = "the recipient"


class _Refused(Exception):
    def __init__(self, what: str, code: int, reply: bytes) -> None:
        text = reply.decode(errors="replace")
        super().__init__(f"refused {what}: {code} {text}")
        self.for_good = smtp_replies.is_final(code, text, to_recipient=what == _RECIPIENT)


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
        try:
            to = Mailbox.parse(notification.to, "to")
            rendered = self.templates.render(notification.template, notification.data)
            message = compose(notification, rendered, self._sender, to, self._reply_to)
        except (BusError, UnicodeError) as error:
            raise PermanentError(quotable(str(error), notification.data)) from None
        kind: type[Exception]
        try:
            # Some providers replace our Message-ID, and know the message only by the id in their reply.
            if theirs := smtp_replies.provider_id(self._send(to, message)):
                return quotable(theirs, notification.data, self.server.password)
            return message_id(notification, self._sender)
        except _Refused as error:
            kind, problem = PermanentError if error.for_good else SendError, str(error)
        except OutcomeUnknown as error:
            kind, problem = OutcomeUnknown, str(error)
        except OSError as error:
            kind, problem = SendError, f"could not be used: {type(error).__name__}: {error}"
        # Raised with no cause: a timeout there would count as doubt, and a reply may quote a secret.
        raise kind(f"The {self.server} {quotable(problem, notification.data, self.server.password)}")

    def check(self) -> list[str]:
        return self.templates.check()

    def close(self) -> None:
        """Hang up the connections kept for reuse. A later send opens a new one."""
        self._idle.close()

    def _send(self, to: Mailbox, message: bytes) -> str:
        smtp = self._idle.take()
        try:
            if smtp is None or not self._resume(smtp, to, message):
                smtp = self.server.connect()
                self._begin(smtp, to, message)
            reply = _hand_over(smtp, message)
        except BaseException as error:
            if smtp and isinstance(error, _Refused):
                hang_up(smtp)
            elif smtp:
                smtp.close()
            raise
        self._idle.keep(smtp)
        return reply

    def _resume(self, smtp: smtplib.SMTP, to: Mailbox, message: bytes) -> bool:
        """Whether a kept connection still serves. No content has left yet, so starting afresh is safe."""
        with suppress(OSError, _Refused):
            self._begin(smtp, to, message)
            return True
        hang_up(smtp)
        return False

    def _begin(self, smtp: smtplib.SMTP, to: Mailbox, message: bytes) -> None:
        options = f" SIZE={len(message)}" if smtp.has_extn("size") else ""
        if not message.isascii():
            if not smtp.has_extn("smtputf8"):
                raise _Refused("the message", 553, b"an address is not ASCII, and SMTPUTF8 is not offered")
            options += " SMTPUTF8 BODY=8BITMIME"
        for what, command, expected in (
            ("the sender or size", f"MAIL FROM:<{self._sender.address}>{options}", {250}),
            (_RECIPIENT, f"RCPT TO:<{to.address}>", {250, 251}),
            ("the message", "DATA", {354}),
        ):
            code, reply = smtp.docmd(command)
            if code not in expected:
                raise _Refused(what, code, reply)


def _hand_over(smtp: smtplib.SMTP, message: bytes) -> str:
    # A server drops a message that lacks the final dot, so doubt begins only once this write is through.
    smtp.send(re.sub(rb"(?m)^\.", b"..", message).removesuffix(b"\r\n") + b"\r\n.\r\n")
    try:
        code, reply = smtp.getreply()
    except OSError as error:
        raise OutcomeUnknown(f"got the message and did not answer: {error}") from None
    if 400 <= code < 600:
        raise _Refused("the message", code, reply)
    if not 200 <= code < 300:
        raise OutcomeUnknown(f"got the message and answered no SMTP: {reply.decode(errors='replace')}")
    return reply.decode(errors="replace")
