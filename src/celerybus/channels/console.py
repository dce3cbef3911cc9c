"""A channel for development: it prints each notification, with its secrets masked."""

import sys
from dataclasses import replace
from os import PathLike
from typing import TYPE_CHECKING, TextIO

from celerybus.channels.secrets import masked, printable
from celerybus.notifications.notification import Notification

if TYPE_CHECKING:
    from celerybus.channels.templates import Templates


class ConsoleChannel:
    def __init__(
        self, templates: "Templates | str | PathLike[str] | None" = None, *, stream: TextIO | None = None
    ) -> None:
        self._stream = stream
        self.templates = None if templates is None else _loaded(templates)

    def __call__(self, notification: Notification) -> None:
        data = masked(notification.data)
        lines = [f"{name}: {value}" for name, value in _heading(notification) if value]
        if self.templates is None:
            lines += [f"{key}: {value!r}" for key, value in data.items()]
        else:
            rendered = self.templates.render_for(replace(notification, data=data))
            lines += [f"Subject: {rendered.subject}", "", *(rendered.text or rendered.html or "").splitlines()]
        lines += [f"Attached: {a.filename!r}, {len(a.content)} bytes" for a in notification.attachments]
        title = f"{notification.channel} {notification.template!r} to {notification.to!r} ({notification.id})"
        stream = self._stream or sys.stdout
        # One write keeps threads apart, and the margin keeps data from posing as a line of the log.
        stream.write(printable("\n".join([title, *lines])).replace("\n", "\n  | ") + "\n")
        stream.flush()

    def check(self) -> list[str]:
        return self.templates.check() if self.templates else []


def _heading(notification: Notification) -> list[tuple[str, str | None]]:
    return [
        ("Tenant", notification.tenant),
        ("Locale", notification.locale),
        ("From", notification.sender),
        ("Reply-To", notification.reply_to),
        ("Cc", ", ".join(notification.cc)),
        ("Bcc", ", ".join(notification.bcc)),
        *masked(notification.headers).items(),
    ]


def _loaded(templates: "Templates | str | PathLike[str]") -> "Templates":
    from celerybus.channels.templates import Templates  # only now is Jinja needed

    return Templates.of(templates)
