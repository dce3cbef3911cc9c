"""One POST, on a connection of its own, to an address that was checked first.

httpx's transport is used without its client, which would log URLs, keep cookies and obey proxy variables.
"""

import socket
import ssl
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import cache
from ipaddress import IPv4Address, IPv6Address, IPv6Network, ip_address
from typing import Any

import httpx

from celerybus.channels.errors import SendError
from celerybus.model.outcomes import OutcomeUnknown, PermanentError

LONGEST_ANSWER = 64 * 1024
NAT64 = IPv6Network("64:ff9b::/96")

_default_context = cache(ssl.create_default_context)


@dataclass(frozen=True)
class Answer:
    status: int
    headers: httpx.Headers
    body: bytes


def is_public(text: str) -> bool:
    address = ip_address(text)
    if isinstance(address, IPv6Address):
        inner = IPv4Address(address.packed[-4:]) if address in NAT64 else address.ipv4_mapped
        address = inner or address.sixtofour or address
    site_local = isinstance(address, IPv6Address) and address.is_site_local
    return address.is_global and not (address.is_multicast or address.is_reserved or site_local)


def post(request: httpx.Request, *, timeout: float, public_only: bool, ssl_context: ssl.SSLContext | None) -> Answer:
    """Errors are worded to follow the endpoint's name."""
    host = request.url.raw_host.decode()
    problem = ""
    for address in _resolve(host, public_only):
        # Connecting to the very address that was checked leaves no second look-up to answer differently.
        exchange = _Exchange(timeout)
        extensions = {
            "timeout": httpx.Timeout(timeout).as_dict(),
            "sni_hostname": host,
            "trace": exchange.note,
        }
        url = request.url.copy_with(host=address)
        pinned = httpx.Request("POST", url, headers=request.headers, stream=request.stream, extensions=extensions)
        try:
            return exchange.run(pinned, ssl_context or _default_context())
        except httpx.TransportError as error:
            problem = f"timed out after {timeout:g} s" if exchange.late else f"{type(error).__name__}: {error}"
        if exchange.handed_over:
            raise OutcomeUnknown(f"got the request and did not answer: {problem}")
        if exchange.connected:
            break
    raise SendError(f"could not be reached: {problem}")


def _resolve(host: str, public_only: bool) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise PermanentError("has no valid host name.") from None
    except OSError as error:
        raise SendError(f"could not be looked up: {error}") from None
    addresses = list(dict.fromkeys(str(entry[4][0]) for entry in found))
    if public_only and not all(map(is_public, addresses)):
        raise PermanentError("is not at a public address. To send there, pass allow_private=True.")
    return addresses


class _Exchange:
    """Follows one request, and cuts its connection at the timeout, however slowly the answer drips in."""

    def __init__(self, timeout: float) -> None:
        self.connected = self.handed_over = self.late = False
        self._timeout = timeout
        self._cleanup = ExitStack()

    def run(self, request: httpx.Request, context: ssl.SSLContext) -> Answer:
        with (
            self._cleanup,
            httpx.HTTPTransport(verify=context) as transport,
            closing(transport.handle_request(request)) as response,
        ):
            body = bytearray()
            with suppress(httpx.TransportError):  # the status has already said what happened
                for chunk in response.iter_raw():
                    body += chunk
                    if len(body) >= LONGEST_ANSWER:
                        break
            return Answer(response.status_code, response.headers, bytes(body[:LONGEST_ANSWER]))

    def note(self, event: str, details: dict[str, Any]) -> None:
        if event == "connection.connect_tcp.complete":
            self.connected = True
            # A duplicate, because TLS takes the original socket over.
            line = self._cleanup.enter_context(details["return_value"].get_extra_info("socket").dup())
            timer = threading.Timer(self._timeout, self._cut, [line])
            timer.daemon = True
            self._cleanup.callback(timer.cancel)
            timer.start()
        elif event == "http11.send_request_body.complete":
            self.handed_over = True

    def _cut(self, line: socket.socket) -> None:
        self.late = True
        with suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)
