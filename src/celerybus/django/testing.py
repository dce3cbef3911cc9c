"""`testbus` for Django's own test cases."""

from functools import cached_property
from typing import TYPE_CHECKING

from celerybus.django import project
from celerybus.testing.testbus import TestBus

if TYPE_CHECKING:
    from unittest import TestCase as _Case
else:
    _Case = object


class BusTestMixin(_Case):
    """Gives a `TestCase` or `TransactionTestCase` its `self.testbus`. It goes first among the base classes."""

    @cached_property
    def testbus(self) -> TestBus:
        return self.enterContext(TestBus(project.bus()))

    def setUp(self) -> None:
        self.testbus  # noqa: B018 - here, and not on the thread of an async test
        super().setUp()
