"""The options of subscribers, channels, jobs, workflows and steps."""

import random
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple, Self, TypedDict

from celerybus.model.durations import Duration, seconds
from celerybus.model.errors import BusError, did_you_mean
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


def refuse_unknown(given: Collection[str], known: Collection[str], what: str) -> None:
    for name in given:
        if name not in known:
            raise BusError(f"{name!r} is not {what}.{did_you_mean(name, known)}")


def count(value: object, what: str, *, least: int = 1) -> int:
    if isinstance(value, str):  # as an environment variable gives it
        with suppress(ValueError):
            value = int(value)
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**31:
        raise BusError(f"{what} must be a whole number from {least} up, not {value!r}.")
    return value


_FLAGS = {**dict.fromkeys(["true", "yes", "on", "1"], True), **dict.fromkeys(["false", "no", "off", "0"], False)}


def flag(value: object, what: str) -> bool:
    if isinstance(value, str):
        value = _FLAGS.get(value.strip().lower(), value)
    if not isinstance(value, bool):
        raise BusError(f"{what} must be True or False, not {value!r}.")
    return value


@dataclass(frozen=True, slots=True)
class Retry:
    """With the defaults, retries go on for 30 hours at the very least, and about 45 as a rule."""

    autoretry_for: tuple[type[BaseException], ...] = (Exception,)
    max_retries: int | None = 71
    retry_backoff: float = 1.0
    retry_backoff_max: float = 3600.0
    retry_jitter: bool = True
    time_limit: float = 300.0

    def overridden(self, options: Mapping[str, Any]) -> Self:
        """This policy with the retry options among `options`."""
        given = {name: _retry_option(name, options[name]) for name in RETRY_OPTIONS if name in options}
        return replace(self, **given) if given else self

    def delay_after(self, failures: int) -> float | None:
        """How long to wait after this many failures, or None if they are too many."""
        if self.max_retries is not None and failures > self.max_retries:
            return None
        delay = min(self.retry_backoff * 2.0 ** min(failures - 1, 64), self.retry_backoff_max)
        return random.uniform(delay / 2, delay) if self.retry_jitter else delay


RETRY_OPTIONS = tuple(field.name for field in fields(Retry))


def _retry_option(name: str, value: Any) -> Any:
    match name:
        case "autoretry_for":
            kinds = tuple(value) if isinstance(value, list | tuple | set) else (value,)
            if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
                raise BusError(f"autoretry_for must list exception classes, not {value!r}.")
            return kinds
        case "max_retries":
            return None if str(value).strip().lower() == "none" else count(value, name, least=0)
        case "retry_jitter":
            return flag(value, name)
        case "retry_backoff" if isinstance(value, bool | str) and str(value).strip().lower() in _FLAGS:
            return float(flag(value, name))  # as in Celery, True stands for one second
    return seconds(value, name, positive=name == "time_limit")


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


@dataclass(frozen=True, slots=True)
class Common:
    """The checked form of the options that every kind of handler takes."""

    name: str
    aliases: tuple[str, ...]
    priority: int | None
    retry: Mapping[str, Any]
    flow: Flow

    @classmethod
    def of(cls, kind: str, default_name: object, options: Mapping[str, Any], known: Collection[str]) -> Self:
        refuse_unknown(options, known, f"an option of a {kind}")
        given = {name: value for name, value in options.items() if value is not None}
        aliases = given.get("aliases", ())
        if not isinstance(aliases, list | tuple | set):
            aliases = [aliases]
        Retry().overridden(options)
        return cls(
            name=checked_name(given.get("name", default_name), kind),
            aliases=tuple(checked_name(alias, kind) for alias in aliases),
            priority=checked_priority(given["priority"]) if "priority" in given else None,
            retry={name: options[name] for name in RETRY_OPTIONS if name in options},
            flow=Flow(
                concurrency=count(given["concurrency"], "concurrency") if "concurrency" in given else None,
                rate=Rate.parse(given["rate_limit"]) if "rate_limit" in given else None,
            ),
        )
