from dataclasses import replace
from datetime import UTC, datetime

from celerybus.notifications.notification import Notification

SECRET = "whsec_YSBrZXkgZm9yIHRlc3RzIG9ubHksIDMyIGJ5dGVzLiE="
HELLO = Notification(
    id="n_1",
    to="ann@example.com",
    channel="email",
    template="hello",
    data={"name": "Ann"},
    created_at=datetime(2025, 1, 2, 3, 4, 5, tzinfo=UTC),
)


def notification(**changes):
    return replace(HELLO, **changes)
