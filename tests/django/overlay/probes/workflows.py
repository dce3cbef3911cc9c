from django.db import transaction

from celerybus import PermanentError
from probes.models import Row
from shop.celery import bus


def first(ctx) -> int:
    return Row.objects.create(what="first").pk


def undo_first(ctx, pk: int):
    Row.objects.filter(pk=pk).update(what="first, undone")


async def second(ctx):
    await Row.objects.acreate(what=f"second {ctx.attempt}")
    if ctx.attempt == 1:
        raise ValueError("not yet")


def third(ctx):
    Row.objects.create(what="third")
    raise PermanentError("no")


@bus.workflow
def saga(run):
    run.step(first, compensate=undo_first)
    run.step(second)
    run.step(third)


@bus.workflow
def here_and_now(run) -> int:
    pk = run.step(first)
    run.step(second)
    return pk


def rolled_back(ctx):
    Row.objects.create(what="lost")
    transaction.set_rollback(True)


@bus.workflow(max_retries=0)
def rolls_a_step_back(run):
    run.step(rolled_back)


@bus.workflow
def between_steps(run):
    Row.objects.create(what="lost")
