"""Where an SMTP server is, and how to reach it safely."""

import smtplib
import ssl
from base64 import b64encode
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import ip_address
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote, urlsplit

from pydantic import SecretStr

from celerybus.model.errors import BusError

Security = Literal["starttls", "tls", "plain"]

PORTS: dict[Security, int] = {"starttls": 587, "tls": 465, "plain": 25}
TLS_PORTS = {465, 2465}  # the second is offered, as by Amazon SES, where a host blocks the first

_default_context = cache(ssl.create_default_context)


@cache
def _own_name() -> str:
    """smtplib would look it up for each connection, which takes seconds where the name does not resolve."""
    return smtplib.SMTP().local_hostname


@dataclass(frozen=True)
class SmtpServer:
    host: str
    port: int
    security: Security
    username: str
    password: SecretStr
    timeout: float
    ssl_context: ssl.SSLContext | None

    def __post_init__(self) -> None:
        if bool(self.username) != bool(self.password):
            raise BusError("An SMTP login needs both a username and a password.")
        if self.password and self.security == "plain" and not _is_loopback(self.host):
            raise BusError(f"A password is never sent in plain text to {self.host}: use 'starttls' or 'tls'.")

    def __str__(self) -> str:
        return f"SMTP server {self.host}:{self.port}"

    def connect(self) -> smtplib.SMTP:
        """A connection that is secured, logged in and ready for a message."""
        if self.security == "tls":
            context = self.ssl_context or _default_context()
            smtp: smtplib.SMTP = smtplib.SMTP_SSL(
                self.host, self.port, _own_name(), timeout=self.timeout, context=context
            )
        else:
            smtp = smtplib.SMTP(self.host, self.port, _own_name(), timeout=self.timeout)
        try:
            if self.security == "starttls":
                smtp.starttls(context=self.ssl_context or _default_context())
            smtp.ehlo_or_helo_if_needed()
            if self.username:
                self._log_in(smtp)
        except BaseException:
            smtp.close()
            raise
        smtp.command_encoding = "utf-8"
        return smtp

    def _log_in(self, smtp: smtplib.SMTP) -> None:
        password = self.password.get_secret_value()
        if (self.username + password).isascii():
            smtp.login(self.username, password)
            return
        # smtplib's own login takes only ASCII.
        code, reply = smtp.docmd("AUTH PLAIN", b64encode(f"\0{self.username}\0{password}".encode()).decode())
        if code != 235:
            raise smtplib.SMTPAuthenticationError(code, reply)


def locate(host: str, port: int | str | None, security: Security | None) -> tuple[str, int, Security]:
    """Check what was given, and choose the rest."""
    if not isinstance(host, str) or not host.strip() or set(host) & set("/@") or host.count(":") == 1:
        raise BusError("The SMTP host must be a name or address alone. For a URL use SmtpChannel.from_url.")
    host = host.strip()
    if port is not None and not (str(port).strip().isdecimal() and 0 < (port := int(port)) < 65536):
        raise BusError(f"The SMTP port must be a number from 1 to 65535, not {port!r}.")
    if security is None:
        security = "tls" if port in TLS_PORTS else "plain" if _is_loopback(host) else "starttls"
    for known, usual_port in PORTS.items():
        if str(security).strip().lower() == known:
            return host, int(port or usual_port), known
    raise BusError(f"security must be 'starttls', 'tls' or 'plain', not {security!r}.")


def options_in(url: str) -> dict[str, Any]:
    """The arguments of `SmtpChannel` that a URL holds. No error quotes it, since it may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if isinstance(url, str) else "")
        query = dict(parse_qsl(parts.query, strict_parsing=True))
        surplus = parts.path.strip("/") or parts.fragment or "@" in parts.query or query.keys() - {"security"}
        if parts.scheme in ("smtp", "smtps") and parts.hostname and not surplus:
            return {
                "host": parts.hostname,
                "port": parts.port,
                "username": unquote(parts.username or ""),
                "password": unquote(parts.password or ""),
                "security": query.get("security", "tls" if parts.scheme == "smtps" else None),
            }
    raise BusError(
        "An SMTP URL looks like smtp://user:password@host:587 or smtps://host, with ?security= at most. "
        "Percent-encode any / ? # [ or ] in the password."
    )


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
