"""What a seller's settings page does. The schedule commits or rolls back with the caller's session."""

from sqlalchemy import delete
from sqlalchemy.orm import Session

from app import bus
from app.events import DigestDue
from app.models import Digest


def choose_digest(session: Session, seller_id: str, *, email: str, locale: str, hour: int, timezone: str) -> None:
    """Choosing again replaces the schedule, since it has the same name."""
    session.merge(Digest(seller_id=seller_id, email=email, locale=locale))
    due = DigestDue(seller_id=seller_id)
    bus.schedule(f"digest:{seller_id}", due, cron=f"0 {hour} * * *", timezone=timezone, session=session)


def stop_digest(session: Session, seller_id: str) -> None:
    session.execute(delete(Digest).where(Digest.seller_id == seller_id))
    bus.unschedule(f"digest:{seller_id}", session=session)
