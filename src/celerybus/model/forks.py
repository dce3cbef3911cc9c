"""The one hook on `os.fork`. A module says here what a child must not share with its parent."""

import os
from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_before: list[Callable[[], object]] = []
_in_parent: list[Callable[[], object]] = []
_in_child: list[Callable[[], object]] = []
_renewals: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()
_parents: list[object] = []


def in_child(action: Callable[[], object]) -> None:
    _in_child.append(action)


def in_child_of(owner: T, renew: Callable[[T], object]) -> None:
    """Call `renew(owner)` in each child, without keeping `owner` alive."""
    _renewals[owner] = renew


def in_parent(*, before: Callable[[], object], after: Callable[[], object]) -> None:
    _before.append(before)
    _in_parent.append(after)


def leave_to_parent(thing: object) -> None:
    """Keep it for ever, so that the child's garbage collector never closes the parent's connections."""
    _parents.append(thing)


def _call(actions: list[Callable[[], object]]) -> None:
    for action in actions:
        action()


def _start_child() -> None:
    _call(_in_child)
    for owner, renew in list(_renewals.items()):
        renew(owner)


os.register_at_fork(
    before=lambda: _call(_before), after_in_parent=lambda: _call(_in_parent), after_in_child=_start_child
)
