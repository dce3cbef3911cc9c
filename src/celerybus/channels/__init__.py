"""Ready-made channels. Each is imported when first named, so nobody pays for a library they don't use."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["ConsoleChannel", "SendError", "SmtpChannel", "Templates", "WebhookChannel"]

_MODULES = {
    "ConsoleChannel": "console",
    "SendError": "errors",
    "SmtpChannel": "smtp",
    "Templates": "templates",
    "WebhookChannel": "webhook",
}

if TYPE_CHECKING:
    from celerybus.channels.console import ConsoleChannel
    from celerybus.channels.errors import SendError
    from celerybus.channels.smtp import SmtpChannel
    from celerybus.channels.templates import Templates
    from celerybus.channels.webhook import WebhookChannel
else:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
