"""The bound on the connections of calls on threads."""

import threading
from contextlib import contextmanager

from celerybus.engine.executor.thread_connections import ThreadConnections


class Call:
    def __init__(self, connections, handler):
        self.handler, self.waits, self.has_one = handler, threading.Event(), threading.Event()
        self._has_asked = threading.Event()
        threading.Thread(target=self._take, args=[connections], daemon=True).start()
        assert self._has_asked.wait(30)

    def _take(self, connections):
        connections.take(self)
        self.has_one.set()
        self._has_asked.set()

    @contextmanager
    def off_the_clock(self):
        self.waits.set()
        self._has_asked.set()
        yield


def test_one_handler_leaves_some_to_the_others_and_all_together_keep_the_bound():
    connections = ThreadConnections(5, has_one_writer=False)
    calls = [Call(connections, handler) for handler in ["busy"] * 5 + ["other"] * 2]
    assert [call.waits.is_set() for call in calls] == [False] * 4 + [True, False, True]

    connections.release(calls[5])
    assert calls[6].has_one.wait(30)
    assert not calls[4].has_one.is_set()
    connections.release(calls[0])
    assert calls[4].has_one.wait(30)


def test_with_one_writer_a_handler_gets_one_and_a_second_release_frees_no_more():
    connections = ThreadConnections(5, has_one_writer=True)
    first, second = Call(connections, "only"), Call(connections, "only")
    assert second.waits.is_set()

    connections.release(first)
    assert second.has_one.wait(30)
    connections.release(first)
    third = Call(connections, "only")
    assert third.waits.is_set()
    connections.release(second)
    assert third.has_one.wait(30)
