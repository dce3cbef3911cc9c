"""Stands between a channel's handler and its provider."""

from collections.abc import Callable
from dataclasses import replace
from inspect import isawaitable
from typing import Any

from celerybus.channels.templates import Rendered, Templates
from celerybus.engine.functions import is_async
from celerybus.notifications.notification import Accepted, Notification
from celerybus.store.sqlalchemy_internals import await_


class Recorder:
    def __init__(self, real: Callable[[Notification], object], sent: list[Notification]) -> None:
        self.real, self._sent = real, sent
        self.provider: Callable[[Notification], Any] | None = None

    @property
    def is_async(self) -> bool:
        return self.provider is not None and is_async(self.provider)

    def render(self, notification: Notification) -> Rendered | None:
        templates = getattr(self.real, "templates", None)
        return templates.render_for(notification) if isinstance(templates, Templates) else None

    def __call__(self, notification: Notification) -> object:
        self.render(notification)
        provider_id = self.provider(notification) if self.provider else None
        if isawaitable(provider_id):
            provider_id = await_(provider_id)
        refused = provider_id.refused if isinstance(provider_id, Accepted) else ()
        self._sent.append(replace(notification, refused=refused))
        return provider_id
