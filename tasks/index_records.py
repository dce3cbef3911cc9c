"""Copies the current state of records to the search service."""

from sqlalchemy import select

from app.clients import Search
from app.models import Order, Product
from celerybus import Context

FIELDS = {Order: ["id", "email", "country"], Product: ["id", "title", "price", "brand_id"]}


def index_records(ctx: Context, model: type[Order | Product], ids: set[str]) -> None:
    if not ids:
        return
    query = select(*(getattr(model, field) for field in FIELDS[model])).where(model.id.in_(ids))
    documents = [dict(row) for row in ctx.session.execute(query).mappings()]
    for gone in ids - {document["id"] for document in documents}:
        ctx.log.info("%s %r is gone.", model.__name__, gone)
    if documents:
        ctx.resolve(Search).save(model.__tablename__, documents)
