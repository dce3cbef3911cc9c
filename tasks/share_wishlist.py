"""A workflow that application code starts: `bus.start(share_wishlist, wishlist_id, recipient, session=session)`."""

from secrets import token_urlsafe

from sqlalchemy import func, update

from app import bus
from app.events import WishlistShared
from app.models import Wishlist
from celerybus import Context, Run, Skip


@bus.workflow()
def share_wishlist(run: Run, wishlist_id: str, recipient: str) -> None:
    run.step(give_share_code, wishlist_id)
    run.emit(WishlistShared(id=wishlist_id, recipient=recipient))  # only if the run succeeds


def give_share_code(ctx: Context, wishlist_id: str) -> None:
    code = func.coalesce(Wishlist.share_code, token_urlsafe(16))  # a code that somebody holds stays good
    change = update(Wishlist).where(Wishlist.id == wishlist_id).values(share_code=code)
    if ctx.session.scalar(change.returning(Wishlist.id)) is None:
        raise Skip(f"wishlist {wishlist_id} is gone")
