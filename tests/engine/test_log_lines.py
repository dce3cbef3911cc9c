"""Lines that are written together read as if each had been a record."""

import io
import logging

import pytest
from celery.utils.log import ColorFormatter

from celerybus.engine.log_lines import write_together

LINES = [f"subscriber=a event_id=evt_{n} 100% done" for n in range(500)]


class Stream(io.StringIO):
    longest_write = 0

    def write(self, text):
        self.longest_write = max(self.longest_write, len(text))
        return super().write(text)


def log_with(formatter, kind=logging.StreamHandler):
    log, handler = logging.Logger("apart"), kind(Stream())
    handler.setFormatter(formatter)
    log.addHandler(handler)
    return log, handler


@pytest.mark.parametrize(
    "formatter",
    [None, logging.Formatter("%(levelname)s %(message)s (%(name)s)"), ColorFormatter("[%(name)s] %(message)s")],
)
def test_the_text_is_the_same_and_no_write_is_too_long_for_a_pipe(formatter):
    (one_by_one, expected), (together, written) = log_with(formatter), log_with(formatter)
    for line in LINES:
        one_by_one.info("%s", line)

    assert write_together(together, LINES, {"event_id": "evt_0"})
    assert written.stream.getvalue() == expected.stream.getvalue()
    assert written.stream.longest_write <= 4096


class Json(logging.Formatter): ...


class Shipping(logging.StreamHandler): ...


def filtered():
    log, handler = log_with(None)
    handler.addFilter(lambda record: True)
    return log, handler


@pytest.mark.parametrize(
    "make",
    [
        lambda: log_with(Json()),
        lambda: log_with(None, Shipping),
        lambda: log_with(logging.Formatter("%(event_id)s %(message)s")),
        lambda: log_with(logging.Formatter("%(event_id)s %(message)s", defaults={"event_id": "-"})),
        lambda: log_with(logging.Formatter("%(message).10s")),
        lambda: log_with(logging.Formatter("%(message).200s")),
        lambda: log_with(logging.Formatter("%(message)-200s|")),
        lambda: log_with(logging.Formatter("%(message)r")),
        filtered,
    ],
)
def test_a_log_that_may_look_at_each_record_is_left_to_get_each(make):
    log, handler = make()
    assert not write_together(log, LINES, {"event_id": "evt_0"})
    assert handler.stream.getvalue() == ""
