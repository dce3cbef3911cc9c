"""A local HTTP server that stands in for the shop's ERP, search service or payment provider."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

from harness.waiting import LOOPBACK


@dataclass(frozen=True)
class Request:
    path: str
    body: Any
    idempotency_key: str | None
    status: int
    at: float


class ProviderServer:
    """Keeps every request, and acts once for each Idempotency-Key, as a real provider does."""

    def __init__(self, *, documents_per_second: float | None = None) -> None:
        self.status = 200
        self.requests: list[Request] = []
        self.accepted: list[Request] = []
        self.before_answering: Callable[[Request], object] = lambda request: None
        self._documents_per_second = documents_per_second
        self._ids: dict[object, str] = {}
        self._one_at_a_time = threading.Lock()
        self._server = _Server(self)
        self.url = f"http://{LOOPBACK}:{self._server.server_port}"

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.shutdown()
        self._server.server_close()

    def bodies(self, path: str) -> list[Any]:
        """Of the requests that it acted on."""
        return [request.body for request in self.accepted if request.path == path]

    def handle(self, path: str, body: Any, idempotency_key: str | None) -> tuple[int, str | None]:
        with self._one_at_a_time:
            if self._documents_per_second:
                time.sleep(len(body) / self._documents_per_second)
            request = Request(path, body, idempotency_key, self.status, time.time())
            self.requests.append(request)
            key = idempotency_key or object()
            if request.status == 200 and key not in self._ids:
                self.accepted.append(request)
                self._ids[key] = f"id-{len(self.accepted)}"
        self.before_answering(request)
        return request.status, self._ids.get(key)


class _Server(ThreadingHTTPServer):
    def __init__(self, provider: ProviderServer) -> None:
        super().__init__((LOOPBACK, 0), _Handler)
        self.provider = provider


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def handle(self) -> None:
        with suppress(ConnectionError, json.JSONDecodeError):  # the caller was killed
            super().handle()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        status, made = self.server.provider.handle(self.path, body, self.headers["Idempotency-Key"])
        answer = json.dumps({"id": made}).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_PUT = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass
