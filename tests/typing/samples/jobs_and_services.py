from abc import ABC, abstractmethod
from datetime import datetime, timedelta
from typing import Protocol, assert_type

from celery import Celery
from sqlalchemy import select
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

from celerybus import Bus, Context, JobContext, Notification
from celerybus.channels import ConsoleChannel

bus = Bus(Celery())


class Base(DeclarativeBase): ...


class Brand(Base):
    __tablename__ = "brands"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]


@bus.job("0 1 * * *", timezone="Europe/Paris", catch_up="all")
def tidy(ctx: JobContext) -> dict[str, int]:
    assert_type(ctx.scheduled_for, datetime)
    for brands in ctx.pages(select(Brand), size=100):
        assert_type(brands[0], Brand)
    for rows in ctx.pages(select(Brand.id, Brand.name)):
        for _, name in rows:
            assert_type(name, str)
    return {}


@bus.job(every=timedelta(minutes=5))
async def poll(ctx: JobContext) -> None:
    async for ids in ctx.pages(select(Brand.id)):
        assert_type(ids[0], int)


@bus.job(every=60, catch_up="some")  # error: arg-type
def wrong_option(ctx: JobContext) -> None: ...


@bus.job(every=60)  # error: type-var
def wrong_context(ctx: int) -> None: ...


@bus.channel("sms", rate_limit="10/s")
def send_sms(notification: Notification) -> str | None:
    return notification.idempotency_key


@bus.channel("push")
async def push(notification: Notification) -> None: ...


@bus.channel("fax")  # error: type-var
def fax(to: str) -> None: ...


bus.add_channel("email", ConsoleChannel())


class Erp(ABC):
    @abstractmethod
    def export(self) -> int: ...


class Search(Protocol):
    def index(self) -> None: ...


class Both(Erp):
    def export(self) -> int:
        return 1

    def index(self) -> None: ...


bus.provide(Erp, Both)
bus.provide(Search, lambda: Both())
bus.provide(Erp, Both())  # error: arg-type


def uses(ctx: Context) -> None:
    assert_type(ctx.resolve(Erp), Erp)
    assert_type(ctx.resolve(Search), Search)
    ctx.notify(to="a@example.com", channel="email", template="hello", data={"n": 1}, resource_id=1, once=True)
    ctx.notify(to="a@example.com", channel="email")  # error: call-arg
    assert_type(ctx.notifications(template="hello"), list[Notification])
