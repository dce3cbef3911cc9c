"""Fences the commits that a run or a job makes as it goes.

A restore or a failover may take one back while the attempt is in a call. Its claim may survive that, so each commit
also checks that the one before it is still there.
"""

import time

from sqlalchemy import BigInteger, Connection, bindparam, func, select, update

from celerybus.store.backends.statements import Statement
from celerybus.store.deliveries import d
from celerybus.store.settling import Claim
from celerybus.store.tables import deliveries

_AS_IT_WAS_LEFT = (
    (d.handler_id == bindparam("handler"))
    & (d.subject == bindparam("this"))
    & (d.claim == bindparam("token"))
    & (func.coalesce(d.checkpoint, 0) == func.coalesce(bindparam("last", type_=BigInteger), d.checkpoint, 0))
)
_FENCING = update(deliveries).where(_AS_IT_WAS_LEFT)
_TOUCH = Statement(_FENCING.values(claim=d.claim))
_ADVANCE = Statement(_FENCING.values(checkpoint=bindparam("next"), failures=0, crashes=0, strikes=0, error=None))
_FIND = Statement(select(d.subject).where(_AS_IT_WAS_LEFT))


def require(connection: Connection, claim: Claim, subject: int, last: int | None) -> None:
    """The transaction commits only if the claim has the subject, and the attempt's `last` checkpoint still stands."""
    _TOUCH.require(connection, 1, handler=claim.handler_id, token=claim.token, this=subject, last=last)


def advance(connection: Connection, claim: Claim, subject: int, last: int | None) -> int:
    """As `require`, for a commit that makes progress, which renews the retries. Returns the new checkpoint."""
    new = time.time_ns()
    _ADVANCE.require(connection, 1, handler=claim.handler_id, token=claim.token, this=subject, last=last, next=new)
    return new


def stands(connection: Connection, claim: Claim, subject: int, last: int) -> bool:
    return bool(_FIND.rows(connection, handler=claim.handler_id, token=claim.token, this=subject, last=last))
