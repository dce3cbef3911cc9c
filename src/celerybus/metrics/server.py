"""The metrics on a port of their own."""

from contextlib import suppress
from http.server import ThreadingHTTPServer

from prometheus_client import MetricsHandler

from celerybus.bus import Bus
from celerybus.metrics.collector import registry_of
from celerybus.metrics.listening import address_of, listen


def serve(bus: Bus, host: str = "127.0.0.1", port: int = 9808) -> None:
    """Print the address, and serve until interrupted. Port 0 takes a free one."""
    bus.runtime.database  # noqa: B018 - bad settings stop the start, not each scrape
    handler = MetricsHandler.factory(registry_of(bus))
    with listen(host, port) as listener, ThreadingHTTPServer((host, port), handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = listener
        with suppress(KeyboardInterrupt):
            print(f"Metrics: {address_of(listener)}/metrics", flush=True)
            server.serve_forever()
