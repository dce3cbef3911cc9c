"""A loopback TCP proxy that fails the way networks do."""

import socket
import threading
from contextlib import suppress
from typing import Self

from harness.waiting import LOOPBACK

# PostgreSQL's CommandComplete message for a COMMIT. Requests are no guide: a prepared COMMIT has no text.
COMMIT_ANSWER = b"C\x00\x00\x00\x0bCOMMIT\x00"


class _Link:
    """One client's connection, and ours to the server on its behalf."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.flowing = threading.Event()
        self.flowing.set()
        self.marked = False

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        self.flowing.set()


class Proxy:
    """Forwards `port` to `target_port`. Faults hit the connections that exist; new ones get through."""

    def __init__(self, target_port: int) -> None:
        self._target_port = target_port
        self._listener = socket.create_server((LOOPBACK, 0))
        self.port: int = self._listener.getsockname()[1]
        self.dropped_commit_answers = 0
        self._drop_after: bytes | None = None
        self._links: set[_Link] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()

    def url_for(self, url: str) -> str:
        """The same URL, through the proxy."""
        return url.replace(f":{self._target_port}", f":{self.port}", 1)

    def freeze(self) -> None:
        """Pass nothing on, not even a close, until `thaw()`."""
        for link in self._links.copy():
            link.flowing.clear()

    def thaw(self) -> None:
        for link in self._links.copy():
            link.flowing.set()

    def cut(self) -> None:
        for link in self._links.copy():
            link.cut()

    def drop_next_commit_answer(self, after: bytes = b"") -> None:
        """Let PostgreSQL commit, then cut the connection in place of its answer.

        With `after`, wait for a connection that sends those bytes, such as a value that a handler inserts.
        """
        with self._lock:
            self._drop_after = after
            for link in self._links.copy():
                link.marked = False

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection((LOOPBACK, self._target_port)) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            link = _Link(client, server)
            self._links.add(link)
            answers = threading.Thread(target=self._pump, args=(link, server, client), daemon=True)
            answers.start()
            self._pump(link, client, server)
            answers.join()
            self._links.discard(link)

    def _pump(self, link: _Link, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(65536):
                link.flowing.wait()
                if source is link.client:
                    link.marked |= self._drop_after is not None and self._drop_after in data
                elif COMMIT_ANSWER in data and self._takes_the_drop(link):
                    break
                sink.sendall(data)
        link.flowing.wait()
        link.cut()

    def _takes_the_drop(self, link: _Link) -> bool:
        with self._lock:
            if self._drop_after is None or not link.marked:
                return False
            self._drop_after = None
            self.dropped_commit_answers += 1
            return True
