"""Which events a workflow may come to wait for, as far as its code shows.

They are not pruned while it has an older unfinished run. Those that this misses are learned at a run's first wait.
"""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from celerybus.model.errors import BusError
from celerybus.model.events import Catalog
from celerybus.model.names import checked_name


def events_in(workflow: Any, catalog: Catalog) -> set[str]:
    by_class = {each.model.__name__: each.name for each in catalog}
    by_model = {id(each.model): each.name for each in catalog}
    found: set[str] = set()
    for function in _reached_from(workflow, set()):
        codes = list(_with_inner(function.__code__))
        names = {name for code in codes for name in code.co_names}
        if "wait_for" in names:
            values = [*_referred_to(function), *(value for code in codes for value in code.co_consts)]
            values += [item for value in values if isinstance(value, list | tuple) for item in value]
            found |= {by_class[name] for name in names & by_class.keys()}
            found |= {by_model[id(value)] for value in values if id(value) in by_model}
            found |= {value for value in values if _is_a_name(value, catalog)}
    return found


def _is_a_name(value: object, catalog: Catalog) -> bool:
    with suppress(BusError):
        return type(value) is str and ("." in checked_name(value, "event") or value in catalog.by_name)
    return False


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _referred_to(function: Any) -> list[Any]:
    """The globals and the closure's values that it names, and what it names in modules among those."""
    names = {name for code in _with_inner(function.__code__) for name in code.co_names}
    values = [function.__globals__[name] for name in names & function.__globals__.keys()]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is not assigned yet
            values.append(cell.cell_contents)
    return values + [
        vars(each)[name] for each in values if inspect.ismodule(each) for name in names & vars(each).keys()
    ]


def _reached_from(function: Any, seen: set[object]) -> Iterator[Any]:
    """It, and the functions of its own package or with a `run` parameter that it refers to, and so on."""
    function = inspect.unwrap(function)
    if inspect.isfunction(function) and function not in seen:
        seen.add(function)
        yield function
        for other in filter(inspect.isfunction, _referred_to(function)):
            if _package(other) == _package(function) or "run" in other.__code__.co_varnames[:1]:
                yield from _reached_from(other, seen)


def _package(function: Any) -> str:
    return str(function.__module__).partition(".")[0]
