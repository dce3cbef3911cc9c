"""The notifications and loose ends of some subjects and of all that they caused."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from celerybus.model.outcomes import Outcome
from celerybus.operations import deliveries
from celerybus.operations.chapters import EFFECTS, chapters
from celerybus.operations.directory import Directory
from celerybus.operations.values import Delivery, Line, Match, Story, Summary
from celerybus.operations.words import listed, span
from celerybus.store import attempts, stand_ins
from celerybus.store.operating import listing, subjects
from celerybus.store.operating.access import current_time
from celerybus.store.operating.paging import AnyRow
from celerybus.store.tables import Kind

MOST_SUBJECTS = 10_000
MOST_LINES = 50

_URGENCY = {
    state: rank for rank, state in enumerate(("failed", "retrying", "blocked", "waiting", "running", "scheduled"))
}

Root = tuple[Kind, AnyRow, Match | None]
Family = defaultdict[
    Kind, dict[int, Match | None]
]  # each subject by its kind and `seq`, with the match that it came of


@dataclass(slots=True)
class _Kin:
    family: Family = field(default_factory=lambda: defaultdict(dict))
    states: defaultdict[Kind, dict[deliveries.Position, str]] = field(default_factory=lambda: defaultdict(dict))
    ids: set[str] = field(default_factory=set)
    causes_of_runs: set[str] = field(default_factory=set)
    has_stand_ins: bool = False


def summarize(directory: Directory, roots: Sequence[Root], retention: float) -> Summary:
    kin = _follow(directory, roots)
    family, gaps = kin.family, []
    if len(kin.ids) > MOST_SUBJECTS:
        gaps.append(f"This caused more than {MOST_SUBJECTS:,} things, and only the nearest were looked at.")
    now = current_time(directory.connection)
    if any((now - row.created_at).total_seconds() > retention for kind, row, _ in roots if kind is not Kind.CHANNEL):
        gaps.append(f"Some of this is older than {span(retention)}, so what it caused may have been pruned.")
    if outside := _causes_with_more(directory, kin):
        gaps.append(f"What a run sends or emits is in the story of its cause: {listed(sorted(outside), 3)}.")

    loose: list[tuple[int, Kind, int, int]] = []
    unsent, undelivered, batches = set(), [], set()
    for kind, own in family.items():
        states = kin.states[kind]
        open_ends = [(state, seq, handler_id) for (seq, handler_id), state in states.items() if state != Outcome.DONE]
        if kind is Kind.CHANNEL:
            unsent = {seq for _, seq, _ in open_ends}
        else:
            loose += [(_URGENCY.get(state, len(_URGENCY)), kind, -seq, owner) for state, seq, owner in open_ends]
        if kind is Kind.SUBSCRIBER:
            undelivered = sorted(own.keys() - {seq for seq, _ in states}, reverse=True)
            batches = {
                owner
                for (_, owner), state in states.items()
                if state == Outcome.DONE and directory.by_id[owner].batch_size
            }
    if batches:
        names = listed(sorted(directory.name_of(each) for each in batches))
        gaps.append(f"What a batch of {names} did without naming an event is in no event's story.")

    mails = sorted(family[Kind.CHANNEL], key=lambda seq: (seq not in unsent, -seq))
    loose_ends = [(kind, -seq, owner) for _, kind, seq, owner in sorted(loose)[:MOST_LINES]]
    events = _lines(directory, family, Kind.SUBSCRIBER, undelivered[:MOST_LINES])
    just_delivered = [Line(each, line.via) for line in events for each in line.item.deliveries]
    return Summary(
        _lines(directory, family, Kind.CHANNEL, mails[:MOST_LINES]),
        [*_loose_ends(directory, family, loose_ends), *just_delivered],
        [line for line in events if not line.item.deliveries],
        len(mails[MOST_LINES:]),
        len(loose[MOST_LINES:]) + len(undelivered[MOST_LINES:]),
        gaps,
        kin.has_stand_ins,
    )


def _follow(directory: Directory, roots: Sequence[Root]) -> _Kin:
    """A generation at a time, until there are too many."""
    connection, kin, generation = directory.connection, _Kin(), list(roots)
    while generation:
        causes, fresh = {}, defaultdict(list)
        for kind, row, via in generation:
            if row.id not in kin.ids:
                kin.ids.add(row.id)
                kin.family[kind][row.seq] = via
                fresh[kind].append(row.seq)
                if kind is not Kind.CHANNEL:
                    causes[row.id] = via
                if kind is Kind.WORKFLOW and row.causation_id:
                    kin.causes_of_runs.add(row.causation_id)
        # Before their effects are looked for, so that whatever is seen as done has its effects seen too.
        for kind, seqs in fresh.items():
            kin.states[kind] |= _states(directory, kind, seqs)
        if len(kin.ids) > MOST_SUBJECTS or not causes:
            break
        generation = [
            (kind, row, causes[row.causation_id])
            for kind in EFFECTS
            for row in subjects.caused_by(connection, kind, causes, MOST_SUBJECTS + 1)
        ]
        for kind in (Kind.CHANNEL, Kind.WORKFLOW):
            if found := stand_ins.of(connection, kind, causes):
                generation += [(kind, row, causes[found[row.seq]]) for row in subjects.heads(connection, kind, found)]
                kin.has_stand_ins = True
    return kin


def _causes_with_more(directory: Directory, kin: _Kin) -> set[str]:
    """A run that an event or tick started hands on that cause, and not its own id."""
    outside = kin.causes_of_runs - kin.ids
    return {
        row.causation_id
        for kind in (EFFECTS if outside else ())
        for row in subjects.caused_by(directory.connection, kind, outside, len(kin.ids) + MOST_LINES)
        if row.id not in kin.ids
    }


def _states(directory: Directory, kind: Kind, seqs: Collection[int]) -> dict[deliveries.Position, str]:
    connection, owners = directory.connection, directory.ids_of(kind)
    unfinished = listing.unfinished(connection, owners, seqs)  # first, so that one which finishes meanwhile is seen
    ended = {(row.subject, row.handler_id): row.outcome for row in attempts.endings(connection, owners, seqs)}
    return ended | {(row.subject, row.handler_id): row.standing for row in unfinished}


def _lines(directory: Directory, family: Family, kind: Kind, seqs: list[int]) -> list[Line[Story]]:
    told = chapters(directory, kind, seqs, history=False)
    return [Line(told[seq], family[kind][seq]) for seq in seqs if seq in told]


def _loose_ends(
    directory: Directory, family: Family, loose_ends: list[tuple[Kind, int, int]]
) -> Iterator[Line[Delivery]]:
    found: dict[deliveries.Position, Delivery] = {}
    for kind in {kind for kind, _, _ in loose_ends}:
        rows = subjects.load(directory.connection, kind, [seq for own, seq, _ in loose_ends if own is kind])
        found |= deliveries.of_subjects(directory, kind, rows)
    return (Line(found[seq, owner], family[kind][seq]) for kind, seq, owner in loose_ends if (seq, owner) in found)
