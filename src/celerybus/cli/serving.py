"""`dashboard` and `metrics`. Their libraries are extras, so they are imported only here."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import click

from celerybus.cli.application import pass_operations
from celerybus.model.errors import BusError
from celerybus.operations import Operations

_PORT = click.IntRange(0, 65535)

_host = click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")


@contextmanager
def _extra(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise BusError(f"This needs the {name} extra ({error}). Run `pip install 'celerybus[{name}]'`.") from None


@click.command()
@_host
@click.option("--port", type=_PORT, default=8765, show_default=True, metavar="PORT")
@click.option("--read-only", is_flag=True, help="Allow no changes.")
@click.option("--quiet", is_flag=True, hidden=True)  # `dev` prints the link itself, once for all its reloads
@pass_operations
def dashboard(operations: Operations, host: str, port: int, read_only: bool, quiet: bool) -> None:
    """Serve the dashboard, and print the address to log in at."""
    with _extra("dashboard"):
        from celerybus.dashboard import serve
    with suppress(KeyboardInterrupt):
        serve(operations.bus, host=host, port=port, read_only=read_only, quiet=quiet)


@click.command()
@_host
@click.option("--port", type=_PORT, default=9808, show_default=True, metavar="PORT")
@pass_operations
def metrics(operations: Operations, host: str, port: int) -> None:
    """Serve metrics for Prometheus."""
    with _extra("metrics"):
        from celerybus.metrics import serve
    with suppress(KeyboardInterrupt):
        serve(operations.bus, host=host, port=port)
