"""An SMTP server that keeps what it is sent, and can refuse or stall."""

import asyncio
import email
import email.policy
import threading
import time
from collections import deque
from dataclasses import dataclass
from email.message import EmailMessage
from typing import Any, Self

from aiosmtpd.controller import Controller
from aiosmtpd.smtp import SMTP, Envelope, Session

from harness.waiting import LOOPBACK, free_port, wait_until


@dataclass(frozen=True)
class Mail:
    sender: str
    recipients: list[str]
    message: EmailMessage
    arrived_at: float
    """As `time.time()` gives it."""

    @property
    def subject(self) -> str:
        return str(self.message["Subject"])

    def body(self, subtype: str = "plain") -> str:
        part = self.message.get_body((subtype,))
        return str(part.get_content()) if part else ""


class MailServer:
    """`options` go to aiosmtpd's `Controller`: `tls_context`, `ssl_context`, `authenticator` and so on."""

    host = LOOPBACK

    def __init__(self, **options: Any) -> None:
        self.port = free_port()
        self.messages: list[Mail] = []
        self.refused: list[Mail] = []
        self._options = {"server_hostname": "localhost", "ready_timeout": 30, **options}
        self._controller: Controller | None = None
        self._next_refusals: deque[str] = deque()
        self._standing_refusal: str | None = None
        self._recipient_refusals: dict[str, str] = {}
        self._stalled = threading.Event()

    @property
    def url(self) -> str:
        return f"smtp://{self.host}:{self.port}"

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> Self:
        self._controller = Controller(self, hostname=self.host, port=self.port, **self._options)
        self._controller.start()
        return self

    def stop(self) -> None:
        if self._controller:
            self._controller.stop()
            self._controller = None

    def refuse(self, reply: str = "451 Try again later", times: int | None = None) -> None:
        """Refuse the next `times` messages, or all until `accept()`."""
        if times is None:
            self._standing_refusal = reply
        else:
            self._next_refusals.extend([reply] * times)

    def refuse_recipient(self, address: str, reply: str = "550 No such user") -> None:
        self._recipient_refusals[address] = reply

    def stall(self) -> None:
        """Keep each message but hold back the answer until `accept()`, leaving the sender in doubt."""
        self._stalled.set()

    def accept(self) -> None:
        """End every refusal and stall."""
        self._standing_refusal = None
        self._next_refusals.clear()
        self._recipient_refusals.clear()
        self._stalled.clear()

    def wait_for(self, count: int = 1, timeout: float = 30) -> list[Mail]:
        wait_until(lambda: len(self.messages) >= count, timeout, what=f"{count} mail(s)")
        return list(self.messages)

    async def handle_RCPT(
        self, server: SMTP, session: Session, envelope: Envelope, address: str, options: list[str]
    ) -> str:
        if refusal := self._recipient_refusals.get(address):
            return refusal
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> str:
        message = email.message_from_bytes(envelope.original_content or b"", policy=email.policy.default)
        mail = Mail(envelope.mail_from or "", list(envelope.rcpt_tos), message, time.time())
        if refusal := self._next_refusals.popleft() if self._next_refusals else self._standing_refusal:
            self.refused.append(mail)
            return refusal
        self.messages.append(mail)
        while self._stalled.is_set():
            await asyncio.sleep(0.01)
        return "250 OK"
