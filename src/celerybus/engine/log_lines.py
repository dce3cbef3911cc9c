"""Writes many lines to a plain text log at once. A record for each would cost as much as a quick handler's delivery."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from logging.handlers import WatchedFileHandler
from typing import Any

_PLAIN_HANDLERS = (logging.StreamHandler, logging.FileHandler, WatchedFileHandler)
_PLAIN_FORMATTERS = ("builtins.NoneType", "logging.Formatter", "celery.utils.log.ColorFormatter")
_AT_ONCE = 4096  # characters. A longer write to a pipe may be mixed with another process's.
# A format that cuts, pads or quotes the message treats one of these otherwise than the other.
_MESSAGE, _LONG_MESSAGE = "<the message>", "<the\nmessage>" * (_AT_ONCE // 10)


def write_together(log: logging.Logger, lines: Iterable[str], sample: Mapping[str, Any]) -> bool:
    """Writes at INFO just what a record for each line would. `sample` has the fields of one such record.

    False, with nothing written, if a filter, a handler or a format might look at the single records.
    """
    record = log.makeRecord(log.name, logging.INFO, __file__, 0, _MESSAGE, (), None)
    layouts = {handler: _layout(handler, record, sample) for handler in _handlers_of(log)}
    if log.filters or not all(layouts.values()):
        return False
    lines = list(lines)
    longest = max(map(len, lines))
    for handler, layout in layouts.items():
        before, _, after = layout.partition(_MESSAGE)
        many = max(1, _AT_ONCE // (len(layout) + longest))
        for start in range(0, len(lines), many):
            record.msg = f"{after}\n{before}".join(lines[start : start + many])
            handler.handle(record)
    return True


def _handlers_of(log: logging.Logger | None) -> Iterator[logging.Handler]:
    while log is not None:
        yield from (handler for handler in log.handlers if handler.level <= logging.INFO)
        log = log.parent if log.propagate else None


def _layout(handler: logging.Handler, record: logging.LogRecord, fields: Mapping[str, Any]) -> str:
    """The handler's line for the record, or "" if more than the message may differ from one record to the next."""
    formatter = type(handler.formatter)
    is_plain = type(handler) in _PLAIN_HANDLERS and f"{formatter.__module__}.{formatter.__name__}" in _PLAIN_FORMATTERS
    if not is_plain or handler.filters or getattr(handler, "terminator", None) != "\n":
        return ""
    try:
        layout = handler.format(record)
    except ValueError:  # the format names one of the fields
        return ""
    other = handler.format(logging.makeLogRecord({**vars(record), **fields, "msg": _LONG_MESSAGE}))
    return layout if layout.count(_MESSAGE) == 1 and layout.replace(_MESSAGE, _LONG_MESSAGE) == other else ""
