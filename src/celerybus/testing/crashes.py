"""Cuts a workflow's attempt short at a chosen step, as the death of its process would."""

from collections.abc import Callable
from typing import TypeVar

from sqlalchemy import Connection

from celerybus.engine.attempt import Attempt, GiveWay
from celerybus.store import for_tests
from celerybus.store.runs import StepStatus
from celerybus.store.tables import Kind
from celerybus.transactions.base import HandlerTransaction

T = TypeVar("T")


class Crashes:
    def __init__(self) -> None:
        self.planned: list[tuple[str, bool]] = []  # a step's name, and whether it commits first
        self.has_struck = False
        self.on_strike: Callable[[], None] | None = None

    def armed(self, transaction: HandlerTransaction, attempt: Attempt) -> HandlerTransaction:
        if not self.planned or attempt.handler.kind is not Kind.WORKFLOW:
            return transaction
        commit = transaction.commit

        def crashing(mark: Callable[[Connection], T]) -> T:
            def watched(connection: Connection) -> T:
                before = for_tests.steps_of(connection, attempt.subject)
                result = mark(connection)
                after = for_tests.steps_of(connection, attempt.subject)
                if after and after != before and after[-1][1] == StepStatus.DONE:
                    self._strike(after[-1][0])
                return result

            result = commit(watched)
            if self.has_struck:
                raise GiveWay
            return result

        transaction.commit = crashing  # type: ignore[method-assign]
        return transaction

    def _strike(self, step: str) -> None:
        if plan := next((plan for plan in self.planned if plan[0] == step), None):
            self.planned.remove(plan)
            self.has_struck = True
            if self.on_strike:
                self.on_strike()
            if not plan[1]:
                raise GiveWay
