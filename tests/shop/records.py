"""Short ways to arrange and read the shop's records."""

from sqlalchemy import select

from app.commerce import place_order
from app.db import Session


def add(*records):
    with Session.begin() as session:
        session.add_all(records)


def change(statement):
    with Session.begin() as session:
        session.execute(statement)


def read(*columns):
    """Sorted values of one column, or a dict from the first of two to the second."""
    with Session() as session:
        rows = session.execute(select(*columns)).all()
    return sorted(row[0] for row in rows) if len(columns) == 1 else dict(rows)


def order(basket=None, country="GB"):
    """Places one, by default for $29.00, and returns its id."""
    basket = basket or {"cup": 2, "pot": 1}
    with Session.begin() as session:
        return place_order(session, email="ada@example.com", country=country, seller_id="seller", basket=basket).id
