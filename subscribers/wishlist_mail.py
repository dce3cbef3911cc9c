"""Reacts to an event that a workflow emitted. The code is a secret: whole in the mail, and masked in the log."""

from pydantic import SecretStr

from app import bus
from app.events import WishlistShared
from app.models import Wishlist
from celerybus import Context, Event


@bus.subscriber(WishlistShared)
def mail_shared_wishlist(event: Event[WishlistShared], ctx: Context) -> None:
    wishlist = ctx.session.get(Wishlist, event.data.id)
    if wishlist is None or wishlist.share_code is None:
        ctx.log.info("Wishlist %r is gone, or no longer shared.", event.data.id)
        return
    ctx.notify(
        to=event.data.recipient,
        channel="email",
        template="wishlist-shared",
        data={"owner_name": wishlist.owner_name, "share_code": SecretStr(wishlist.share_code)},
        resource_id=wishlist.id,
        once=True,
    )
