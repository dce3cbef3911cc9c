"""The options of subscribers, channels, jobs, workflows and steps."""

import random
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Self, TypedDict

from pydantic import BeforeValidator, Field, PlainValidator

from celerybus.model.checking import (
    Checked,
    Flag,
    Number,
    PositiveSeconds,
    Seconds,
    flag,
    listed,
    refuse_unknown,
    whole_number,
)
from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError
from celerybus.model.names import checked_name
from celerybus.model.priorities import checked_priority


class RetryOptions(TypedDict, total=False):
    autoretry_for: type[BaseException] | Sequence[type[BaseException]]
    max_retries: int | None
    retry_backoff: Duration
    retry_backoff_max: Duration
    retry_jitter: bool
    time_limit: Duration


class NamedOptions(RetryOptions, total=False):
    name: str
    aliases: str | Sequence[str]
    priority: int


class LimitedOptions(NamedOptions, total=False):
    concurrency: int
    rate_limit: str
    threads: int


def _unless_none(value: object) -> object:
    return None if str(value).strip().lower() == "none" else value


def _true_as_a_second(value: object) -> object:
    """As in Celery."""
    with suppress(BusError):
        return float(flag(value, "")) if isinstance(value, bool | str) else value
    return value


class Retry(Checked):
    """With the defaults, retries go on for 30 hours at the very least, and about 45 as a rule."""

    autoretry_for: Annotated[tuple[type[BaseException], ...], BeforeValidator(listed)] = Field(
        default=(Exception,), description="an exception class, or a list of them"
    )
    max_retries: Annotated[Number | None, whole_number(0), BeforeValidator(_unless_none)] = 71
    retry_backoff: Annotated[Seconds, BeforeValidator(_true_as_a_second)] = 1.0
    retry_backoff_max: Seconds = 3600.0
    retry_jitter: Flag = True
    time_limit: PositiveSeconds = 300.0

    def overridden(self, options: Mapping[str, Any]) -> Self:
        """This policy with the retry options among `options`."""
        return self if options.keys().isdisjoint(RETRY_OPTIONS) else self.read({**dict(self), **options})

    def delay_after(self, failures: int) -> float | None:
        """How long to wait after this many failures, or None if they are too many."""
        if self.max_retries is not None and failures > self.max_retries:
            return None
        delay = min(self.retry_backoff * 2.0 ** min(failures - 1, 64), self.retry_backoff_max)
        return random.uniform(delay / 2, delay) if self.retry_jitter else delay


RETRY_OPTIONS = tuple(Retry.model_fields)


class Rate(NamedTuple):
    calls: int
    period: float

    @classmethod
    def parse(cls, text: object) -> Self:
        found = _RATE.fullmatch(text.strip()) if isinstance(text, str) else None
        calls = float(found["calls"]) if found else 0
        if not found or calls == 0:
            raise BusError(f"rate_limit must look like '100/s', '10/m', '5/h' or '20/10s', not {text!r}.")
        per = found["period"]
        period = seconds(f"1{per}" if per.isalpha() else per, "rate_limit's period", positive=True)
        whole = max(1, int(calls))
        return cls(whole, period * whole / calls)


_RATE = re.compile(r"(?P<calls>\d(_?\d){0,15}(\.\d{1,9})?)\s*/\s*(?P<period>.*[A-Za-z])")


@dataclass(frozen=True, slots=True)
class Flow:
    """What holds a handler's deliveries back, across all workers."""

    keyed: bool = False
    concurrency: int | None = None
    rate: Rate | None = None
    batch_size: int | None = None
    batch_wait: float = 0.0

    @property
    def exclusive(self) -> bool:
        """Whether claims must be made one at a time, each in view of what the others hold."""
        return self.keyed or self.concurrency is not None or self.rate is not None


MOST_THREADS = 1000
THREAD_COUNT = Field(ge=1, le=MOST_THREADS, description=f"a whole number from 1 to {MOST_THREADS}")


class _Given(Checked):
    aliases: Annotated[tuple[Any, ...], BeforeValidator(listed)] = ()
    priority: Annotated[int | None, PlainValidator(checked_priority)] = None
    concurrency: Annotated[Number | None, whole_number(1)] = None
    rate_limit: Annotated[Rate | None, PlainValidator(Rate.parse)] = None
    threads: Annotated[Number | None, THREAD_COUNT] = None


@dataclass(frozen=True, slots=True)
class Common:
    """The checked form of the options that every kind of handler takes."""

    name: str
    aliases: tuple[str, ...]
    priority: int | None
    retry: Mapping[str, Any]
    flow: Flow
    threads: int | None  # None where `bus_threads` decides

    @classmethod
    def of(cls, kind: str, default_name: object, options: Mapping[str, Any], known: Collection[str]) -> Self:
        refuse_unknown(options, known, f"an option of a {kind}")
        stated = {name: value for name, value in options.items() if value is not None}
        given = _Given.read(stated)
        return cls(
            name=checked_name(stated.get("name", default_name), kind),
            aliases=tuple(checked_name(alias, kind) for alias in given.aliases),
            priority=given.priority,
            retry={name: value for name, value in Retry.read(options) if name in options},
            flow=Flow(concurrency=given.concurrency, rate=given.rate_limit),
            threads=given.threads if "threads" in known else 1,
        )
