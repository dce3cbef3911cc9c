from asgiref.sync import sync_to_async
from django.db import transaction
from django.db.models import F

from probes.models import Row
from shop.celery import bus

YEARLY = "0 0 1 1 *"


def visit(page, ctx):
    Row.objects.filter(pk__in=[row.pk for row in page]).update(number=F("number") + 1)
    transaction.on_commit(lambda: Row.objects.create(what="page"))
    if ctx.attempt == 1 and any(row.what == "row 4" for row in page):
        raise ValueError("in the second page")


@bus.job(YEARLY)
def walk(ctx):
    for page in ctx.pages(Row.objects.filter(what__startswith="row"), size=3, key=["at", "pk"]):
        visit(page, ctx)


@bus.job(YEARLY)
async def async_walk(ctx):
    async for page in ctx.pages(Row.objects.filter(what__startswith="row"), size=3):
        await sync_to_async(visit)(page, ctx)


@bus.job(YEARLY, max_retries=0)
def walk_in_a_block(ctx):
    with transaction.atomic():
        Row.objects.create(what="lost")
        list(ctx.pages(Row.objects))
