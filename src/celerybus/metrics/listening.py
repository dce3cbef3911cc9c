"""A listening socket, opened before a server starts so that a bad address is a plain error."""

import socket
from ipaddress import ip_address

from celerybus.model.errors import BusError


def listen(host: str, port: int) -> socket.socket:
    name = host.strip("[]")
    if not name:  # to the system, this would mean every address
        raise BusError("The host is empty. Give 127.0.0.1 for this machine alone, or 0.0.0.0 for every address.")
    try:
        return socket.create_server((name, port), family=socket.AF_INET6 if ":" in name else socket.AF_INET)
    except (OSError, OverflowError, TypeError) as error:
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise BusError(f"Cannot listen on {host}, port {port}: {reason.rstrip('.')}.") from None


def is_loopback(listener: socket.socket) -> bool:
    return ip_address(listener.getsockname()[0]).is_loopback


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
