"""Keeps a session's `after_commit` listeners for the real commit. A handler's own `commit()` only sets a savepoint."""

from collections.abc import Callable
from typing import Any

from sqlalchemy.orm import Session


class AfterCommitGate:
    """Stands in the place of the listeners. SQLAlchemy has no public way to hold an event back."""

    def __init__(self, session: Session, is_real: Callable[[Any], bool]) -> None:
        dispatch: Any = session.dispatch
        self._listeners = dispatch.after_commit.for_modify(dispatch)  # later ones are added to this same collection
        self._is_real = is_real
        dispatch.after_commit = self

    def __call__(self, session: Session) -> None:
        if self._is_real(session):
            self._listeners(session)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._listeners, name)
