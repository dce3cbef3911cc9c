"""Real SMTP and HTTP servers on free loopback ports, which misbehave when told to."""

import asyncio
import email
import email.policy
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

from aiosmtpd.controller import Controller

HANG, DROP, DRIP, FLOOD = "hang", "drop", "drip", "flood"


class Inbox:
    """`faults` maps a command to what the server does, once, instead of accepting it."""

    def __init__(self):
        self.faults, self.envelopes, self.sessions = {}, [], []

    @property
    def messages(self):
        return [email.message_from_bytes(e.content, policy=email.policy.default) for e in self.envelopes]

    async def _answer(self, command, server):
        fault = self.faults.pop(command, "250 OK")
        if fault == HANG:
            await asyncio.Event().wait()
        if fault == DROP:
            server.transport.abort()
        return fault

    async def handle_MAIL(self, server, session, envelope, address, options):
        envelope.mail_from = address
        return await self._answer("MAIL", server)

    async def handle_RCPT(self, server, session, envelope, address, options):
        envelope.rcpt_tos.append(address)
        return await self._answer("RCPT", server)

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        self.sessions.append(session)
        return await self._answer("DATA", server)

    async def handle_QUIT(self, server, session, envelope):
        return await self._answer("QUIT", server)


class _OnAnyPort(Controller):
    def _trigger_server(self):
        self.port = self.server.sockets[0].getsockname()[1]
        super()._trigger_server()


@contextmanager
def smtp_server(**options):
    inbox = Inbox()
    controller = _OnAnyPort(inbox, "127.0.0.1", 0, server_hostname="localhost", ready_timeout=30, **options)
    controller.start()
    inbox.port = controller.port
    try:
        yield inbox
    finally:
        controller.stop()


class _Endpoint(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        with suppress(OSError):
            self._answer(self.server.answer)

    def _answer(self, answer):
        if answer == HANG:
            self.server.closing.wait()
        elif answer == DRIP:
            self.wfile.write(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not self.server.closing.wait(0.02):
                self.wfile.write(b"z")
        elif answer == FLOOD:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            while not self.server.closing.is_set():
                self.wfile.write(b"z" * 8192)
        elif answer != DROP:
            status, headers, body = answer
            self.send_response_only(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def http_server(context=None):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Endpoint) as server:
        if context:
            server.socket = context.wrap_socket(server.socket, server_side=True)
        server.requests, server.answer, server.closing = [], (200, {}, b""), threading.Event()
        server.port = server.server_port
        server.url = f"{'https' if context else 'http'}://localhost:{server.port}/hooks/t0ken"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


@contextmanager
def dead_server(listening):
    """A port of our own that refuses connections, or takes them and says nothing."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        if listening:
            held.listen()
        yield SimpleNamespace(port=held.getsockname()[1])
