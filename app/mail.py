"""Mail goes to the server at SMTP_URL, or else to the worker's console."""

import os
from pathlib import Path

from celerybus.channels import ConsoleChannel, SmtpChannel, Templates


def money(cents: int) -> str:
    return f"${cents // 100:,}.{cents % 100:02}"


def mail_channel() -> SmtpChannel | ConsoleChannel:
    templates = Templates(Path(__file__).with_name("templates"), filters={"money": money})
    if url := os.environ.get("SMTP_URL"):
        sender = os.environ.get("MAIL_FROM") or "Shop <shop@example.com>"
        return SmtpChannel.from_url(url, sender=sender, templates=templates)
    return ConsoleChannel(templates)
