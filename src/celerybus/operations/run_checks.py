"""Replays the unfinished runs against the code that is loaded, and says which would break. It changes nothing."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from sqlalchemy import Connection

from celerybus.engine.handler import Registry
from celerybus.model.errors import BusError
from celerybus.model.outcomes import PermanentError
from celerybus.operations.directory import Directory
from celerybus.operations.values import Problem
from celerybus.store import runs
from celerybus.store.operating import families
from celerybus.store.operating.access import Access
from celerybus.store.runs import StoredRun
from celerybus.store.tables import Kind
from celerybus.workflows.workflow import Workflow

_BATCH = 100


@dataclass(slots=True)
class RunCheck:
    runs: int = 0  # how many were replayed
    problems: list[Problem] = field(default_factory=list)  # one for each that would break


def check_runs(access: Access, handlers: Registry) -> RunCheck:
    with access.transaction() as connection:
        directory = Directory(connection)
        names = {each: directory.name_of(each) for each in directory.ids_of(Kind.WORKFLOW)}
    found = RunCheck()
    for batch in _batches(access, list(names)):
        with access.transaction() as connection:
            for run in list(runs.load(connection, list(batch))):
                found.runs += 1
                name = names.get(run.handler_id, f"#{run.handler_id}")
                if why := _why_it_breaks(connection, handlers.get(Kind.WORKFLOW, name), name, run):
                    key = f" (for {run.key})" if run.key else ""
                    found.problems.append(Problem("error", "run", f"{run.id}{key}: {why}"))
    return found


def _batches(access: Access, handler_ids: list[int]) -> Iterator[Sequence[int]]:
    """Branches that are over come with their parent, since a failure would have them replayed to be undone."""
    for handler_id in handler_ids:
        after = 0
        while True:
            with access.transaction() as connection:
                level = seqs = families.unfinished(connection, handler_id, after, _BATCH)
                below: list[int] = []
                while level := families.dormant_branches(connection, level):
                    below += level
            if not seqs:
                break
            yield seqs
            yield from (below[at : at + _BATCH] for at in range(0, len(below), _BATCH))
            after = seqs[-1]


def _why_it_breaks(connection: Connection, workflow: object, name: str, run: StoredRun) -> str | None:
    if not isinstance(workflow, Workflow):
        return f"No workflow is named {name}. If it was renamed, give it aliases={name!r}."
    try:
        workflow.check(run, lambda query: query(connection))
    except (BusError, PermanentError) as error:
        return str(error)
    except Exception as error:  # without its message, which may quote a secret
        where = traceback.extract_tb(error.__traceback__)[-1]
        return f"The {workflow} would raise {type(error).__name__}, in {where.filename} at line {where.lineno}."
    return None
