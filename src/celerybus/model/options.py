"""The options of subscribers, channels, jobs, workflows and steps."""

import random
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypedDict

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
from celerybus.model.durations import Duration
from celerybus.model.errors import BusError
from celerybus.model.flow import EVERY_EVENT, Flow, Limit, Partitioning
from celerybus.model.names import checked_name
from celerybus.model.priorities import checked_priority
from celerybus.model.rates import Rate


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
    limit: Limit
    partition: str | Mapping[Any, str] | None
    partition_concurrency: int | None
    partition_rate_limit: str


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


MOST_THREADS = 1000
THREAD_COUNT = Field(ge=1, le=MOST_THREADS, description=f"a whole number from 1 to {MOST_THREADS}")


def _made_by_the_bus(value: object) -> Limit:
    if not isinstance(value, Limit):
        raise BusError(f"limit must be what bus.limit(name, ...) returns, not {value!r}.")
    return value


_PARTITION_RATE = PlainValidator(lambda text: Rate.parse(text, "partition_rate_limit"))


class _Given(Checked):
    aliases: Annotated[tuple[Any, ...], BeforeValidator(listed)] = ()
    priority: Annotated[int | None, PlainValidator(checked_priority)] = None
    concurrency: Annotated[Number | None, whole_number(1)] = None
    rate_limit: Annotated[Rate | None, PlainValidator(Rate.parse)] = None
    threads: Annotated[Number | None, THREAD_COUNT] = None
    limit: Annotated[Any, PlainValidator(_made_by_the_bus)] = None
    partition: Any = None
    partition_concurrency: Annotated[Number | None, whole_number(1)] = None
    partition_rate_limit: Annotated[Rate | None, _PARTITION_RATE] = None

    def flow(self, kind: str) -> Flow:
        shared = self.limit or Limit("", None, None)
        concurrency = min(filter(None, (self.concurrency, shared.concurrency)), default=None)
        rate = self.rate_limit or shared.rate
        return Flow(concurrency=concurrency, rate=rate, limit=self.limit, partitioning=self._partitioning(kind))

    def _partitioning(self, kind: str) -> Partitioning | None:
        limits = self.partition_concurrency, self.partition_rate_limit
        if self.partition is None:
            if any(limits):
                raise BusError("partition_concurrency and partition_rate_limit need a partition=.")
            return None
        if kind == "subscriber" and isinstance(self.partition, Mapping):  # it knows the events, and fills these in
            return Partitioning(kind, (), *limits)
        if not isinstance(self.partition, str) or not self.partition.strip():
            raise BusError(f"partition must be the name of a field or a parameter, not {self.partition!r}.")
        return Partitioning(kind, ((EVERY_EVENT, self.partition.strip()),), *limits)


def shared_limit(name: object, concurrency: object, rate_limit: object) -> Limit:
    stated = {"concurrency": concurrency, "rate_limit": rate_limit}
    given = _Given.read({option: value for option, value in stated.items() if value is not None})
    limit = Limit(checked_name(name, "limit"), given.concurrency, given.rate_limit)
    if limit.concurrency is None and limit.rate is None:
        raise BusError(f"The limit {limit.name} needs a concurrency=, a rate_limit= or both.")
    return limit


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
            flow=given.flow(kind),
            threads=given.threads if "threads" in known else 1,
        )
