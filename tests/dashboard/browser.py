"""Chromium, and the servers that tests put it in front of."""

import os
import shutil
import socket
import threading
from contextlib import closing, contextmanager

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.requests import Request
from starlette.responses import Response

from harness import wait_until

OFFLINE = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("chromium is not on the PATH")
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=program, args=OFFLINE)) as browser,
    ):
        yield browser


@contextmanager
def serving(app, **options):
    """Yields the address at which a thread serves the ASGI application."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="error", lifespan="off", ws="none", **options))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        wait_until(lambda: server.started, 60, "the server")
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join()


def stripping(prefix, target):
    """A proxy that serves `target` under the prefix, tells it nothing of that, and rewrites nothing."""

    async def proxy(scope, receive, send):
        request, response = Request(scope, receive), Response(status_code=404)
        if scope["path"].startswith(f"{prefix}/"):
            address = target + scope["raw_path"].decode().removeprefix(prefix) + "?" + scope["query_string"].decode()
            async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
                body = await request.body()
                answer = await client.request(request.method, address, headers=scope["headers"], content=body)
            response = Response(answer.content, answer.status_code)
            response.raw_headers = answer.headers.raw
        await response(scope, receive, send)

    return proxy


def refresh(page):
    """As the page does by itself every few seconds. Returns what its button then says."""
    page.evaluate("refresh(document.getElementById('live'))")
    return page.locator("#live").inner_text()
