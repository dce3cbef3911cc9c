"""Email by Django's templates, translations and mail settings."""

import smtplib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from django.conf import settings
from django.core import mail
from django.core.mail.backends import smtp
from django.utils import translation

from celerybus.channels import smtp_replies
from celerybus.channels.errors import SendError
from celerybus.channels.mail import CONTROL, Mailbox, message_id
from celerybus.channels.secrets import quotable
from celerybus.channels.templates import Rendered
from celerybus.django.templates import DjangoTemplates
from celerybus.model.errors import BusError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError
from celerybus.notifications.notification import Notification


class _Translated(DjangoTemplates):
    def render(self, name: str, data: Mapping[str, Any]) -> Rendered:
        try:
            language = translation.get_supported_language_variant(str(data.get("language")).lower().replace("_", "-"))
        except LookupError:
            language = settings.LANGUAGE_CODE
        with translation.override(language):
            return super().render(name, data)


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
        self.templates = _Translated(templates)
        self._sender = Mailbox.parse(sender, "sender") if sender else None
        self._reply_to = Mailbox.parse(reply_to, "reply_to") if reply_to else None
        self._using = using

    def __call__(self, notification: Notification) -> str:
        sender = self._sender or Mailbox.parse(settings.DEFAULT_FROM_EMAIL, "DEFAULT_FROM_EMAIL")
        try:
            message = self._compose(notification, sender)
        except BusError as error:
            raise PermanentError(quotable(str(error), notification.data)) from None
        mailers: Any = getattr(mail, "mailers", None)
        backend = mail.get_connection() if mailers is None else mailers[self._using or "default"]
        attempt = _explained if isinstance(backend, smtp.EmailBackend) else _as_it_is
        try:
            attempt(backend.open, notification, has_message=False)
            if not attempt(lambda: backend.send_messages([message]), notification, has_message=True):
                raise SendError("The mail backend did not send the message.")
        finally:
            with suppress(Exception):  # a server that has the message has it, however it says goodbye
                backend.close()
        return message_id(notification, sender)

    def check(self) -> list[str]:
        return self.templates.check()

    def _compose(self, notification: Notification, sender: Mailbox) -> mail.EmailMultiAlternatives:
        to = Mailbox.parse(notification.to, "to")
        rendered = self.templates.render(notification.template, notification.data)
        message = mail.EmailMultiAlternatives(
            subject=_as_text(rendered.subject),
            body=rendered.html if rendered.text is None else rendered.text,
            from_email=_spelt(sender),
            to=[_spelt(to)],
            reply_to=[_spelt(self._reply_to)] if self._reply_to else None,
            headers={"Message-ID": message_id(notification, sender), "Auto-Submitted": "auto-generated"},
        )
        if rendered.text is None:
            message.content_subtype = "html"
        elif rendered.html is not None:
            message.attach_alternative(rendered.html, "text/html")
        for attachment in notification.attachments:
            message.attach(_as_text(attachment.filename), attachment.content, attachment.content_type)
        return message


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
    except smtplib.SMTPRecipientsRefused as error:
        kind, problem = _refusal(*next(iter(error.recipients.values())), to_recipient=True)
    except smtplib.SMTPResponseException as error:
        kind, problem = _refusal(error.smtp_code, error.smtp_error)
        kind = kind if has_message else SendError  # a refused greeting or login is about the settings
    except OSError as error:
        kind, problem = OutcomeUnknown if has_message else SendError, f"failed: {type(error).__name__}: {error}"
    # Raised with no cause: a timeout there would count as doubt, and a reply may quote a secret.
    raise kind(f"The mail server {quotable(problem, notification.data)}")


def _refusal(code: int, reply: bytes | str, *, to_recipient: bool = False) -> tuple[type[Exception], str]:
    text = reply.decode(errors="replace") if isinstance(reply, bytes) else reply
    is_final = smtp_replies.is_final(code, text, to_recipient=to_recipient)
    return PermanentError if is_final else SendError, f"refused: {code} {text}"
