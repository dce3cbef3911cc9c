"""Email by Django's templates, translations and mail settings."""

import smtplib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core import mail
from django.core.mail.backends import smtp

from celerybus.channels import smtp_replies
from celerybus.channels.errors import SendError
from celerybus.channels.mail import LONGEST_LINE, Addresses, further_headers, message_id
from celerybus.channels.secrets import quotable
from celerybus.channels.smtp_recipients import left_out
from celerybus.django.templates import DjangoTemplates
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError
from celerybus.notifications.mailbox import CONTROL, Mailbox
from celerybus.notifications.notification import Accepted, Notification


class _Message(mail.EmailMultiAlternatives):
    has_own_headers = False

    def message(self, **options: Any) -> Any:
        message = super().message(**options)
        if self.has_own_headers:  # folded at the usual width, a long URL is cut into encoded words, and no longer works
            message.policy = message.policy.clone(max_line_length=LONGEST_LINE)
        return message


class MailChannel:
    is_safe_in_tests = True  # Django's test runners have put `mail.outbox` in place of the mail backend

    def __init__(
        self,
        templates: str = "mail",
        *,
        sender: str | None = None,
        reply_to: str | None = None,
        using: str | None = None,
    ) -> None:
        """It reads no setting yet. `using` is a name in MAILERS, which Django has from 6.1."""
        if using is not None and not hasattr(mail, "mailers"):
            raise BusError("using= names one of MAILERS, which Django has from 6.1.")
        self.templates = DjangoTemplates(templates)
        self._sender = Mailbox.parse(sender, "sender") if sender else None
        self._reply_to = Mailbox.parse(reply_to, "reply_to") if reply_to else None
        self._using = using

    def __call__(self, notification: Notification) -> str:
        sender = self._sender or Mailbox.parse(settings.DEFAULT_FROM_EMAIL, "DEFAULT_FROM_EMAIL")
        try:
            addresses = Addresses.of(notification, sender, self._reply_to)
            message = self._compose(notification, addresses)
        except BusError as error:
            raise PermanentError(quotable(str(error), notification.data)) from None
        mailers: Any = getattr(mail, "mailers", None)
        backend = mail.get_connection() if mailers is None else mailers[self._using or "default"]
        attempt = _explained if isinstance(backend, smtp.EmailBackend) else _as_it_is
        try:
            attempt(backend.open, notification, has_message=False)
            refused = _watch_recipients(backend, notification, addresses)
            if not attempt(lambda: backend.send_messages([message]), notification, has_message=True):
                raise SendError("The mail backend did not send the message.")
        finally:
            with suppress(Exception):  # a server that has the message has it, however it says goodbye
                backend.close()
        return Accepted(message_id(notification, addresses.sender), refused)

    def check(self) -> list[str]:
        return self.templates.check()

    def _compose(self, notification: Notification, addresses: Addresses) -> _Message:
        rendered = self.templates.render_for(notification)
        message = _Message(
            subject=_as_text(rendered.subject),
            body=rendered.html if rendered.text is None else rendered.text,
            from_email=_spelt(addresses.sender),
            to=[_spelt(addresses.to)],
            cc=[_spelt(each) for each in addresses.cc],
            bcc=[each.address for each in addresses.bcc],
            reply_to=[_spelt(addresses.reply_to)] if addresses.reply_to else None,
            headers={"Message-ID": message_id(notification, addresses.sender)}
            | further_headers(notification, rendered),
        )
        message.has_own_headers = bool(notification.headers)
        if rendered.text is None:
            message.content_subtype = "html"
        elif rendered.html is not None:
            message.attach_alternative(rendered.html, "text/html")
        for attachment in notification.attachments:
            message.attach(_as_text(attachment.filename), attachment.content, attachment.content_type)
        return message


def _watch_recipients(backend: object, notification: Notification, addresses: Addresses) -> list[str]:
    """Left alone, Django sends to whomever the server accepts, even without `to`. The list fills as it sends."""
    refused: list[str] = []
    connection: Any = backend.connection if isinstance(backend, smtp.EmailBackend) else None
    if addresses.copies and isinstance(connection, smtplib.SMTP):
        copies, ask = iter((None, *addresses.copies)), connection.rcpt

        def rcpt(*arguments: Any) -> tuple[int, bytes]:
            code, reply = ask(*arguments)
            refused.extend(left_out(notification, next(copies, addresses.to), code, reply))
            return code, reply

        connection.rcpt = rcpt  # type: ignore[method-assign, assignment]
    return refused


def _as_text(text: str) -> str:
    """The standard library decodes any `=?...?=` in a header, which would let users' text smuggle in a line break."""
    return CONTROL.sub(" ", text).replace("=?", "= ?")


def _spelt(mailbox: Mailbox) -> str:
    name = _as_text(mailbox.name).replace("\\", "\\\\").replace('"', '\\"')
    return f'"{name}" <{mailbox.address}>' if name else mailbox.address


def _as_it_is(step: Callable[[], object], notification: Notification, *, has_message: bool) -> object:
    return step()


def _explained(step: Callable[[], object], notification: Notification, *, has_message: bool) -> object:
    """What SMTP's errors mean for a retry."""
    kind: type[Exception]
    try:
        return step()
    except smtp_replies.Refused as error:
        kind, problem = PermanentError if error.for_good else SendError, str(error)
    except smtplib.SMTPRecipientsRefused as error:
        kind, problem = _refusal(*next(iter(error.recipients.values())), to_recipient=True)
    except smtplib.SMTPResponseException as error:
        kind, problem = _refusal(error.smtp_code, error.smtp_error)
        kind = kind if has_message else SendError  # a refused greeting or login is about the settings
    except OSError as error:
        kind, problem = OutcomeUnknown if has_message else SendError, f"failed: {type(error).__name__}: {error}"
    # Raised with no cause: a timeout there would count as doubt, and a reply may quote a secret.
    raise kind(f"The mail server {quotable(problem, notification.data, notification.headers)}")


def _refusal(code: int, reply: bytes | str, *, to_recipient: bool = False) -> tuple[type[Exception], str]:
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    is_final = smtp_replies.is_final(code, text, to_recipient=to_recipient)
    return PermanentError if is_final else SendError, f"refused: {code} {text}"
