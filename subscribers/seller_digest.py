"""Each seller's own schedule emits the event. The mail is in the seller's language, if it has been translated."""

from sqlalchemy import func, select

from app import bus
from app.events import DigestDue
from app.models import Digest, Order
from celerybus import Context, Event


@bus.subscriber(DigestDue)
def send_seller_digest(event: Event[DigestDue], ctx: Context) -> None:
    digest = ctx.session.get(Digest, event.data.seller_id)
    if digest is None:
        ctx.log.info("The digest of seller %r is gone.", event.data.seller_id)
        return
    by_status = select(Order.status, func.count()).where(Order.seller_id == digest.seller_id).group_by(Order.status)
    orders = dict(ctx.session.execute(by_status).all())
    ctx.notify(
        to=digest.email,
        channel="email",
        template="seller-digest",
        data={
            "open": sum(orders.get(status, 0) for status in ("placed", "accepted", "paid")),
            "returning": orders.get("returning", 0),
        },
        tenant=digest.seller_id,
        locale=digest.locale,
    )
