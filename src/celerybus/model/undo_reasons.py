"""Why a run is being undone. The text is stored and shown, and how it begins says what kind of reason it is."""

BY_AN_OPERATOR = "cancelled"  # the only one that also gives up on a step whose outcome is unknown
FROM_CODE = "cancelled: by the application"
DEADLINE = "cancelled: its deadline passed"
WITH_ITS_PARENT = "cancelled: the run that it is a branch of is being undone"
SKIPPED = "skipped: "


def by_event(name: str, event_id: str) -> str:
    return f"cancelled: by {name} ({event_id})"


def is_a_cancel(reason: str | None) -> bool:
    """Also of an undone run's error, which may go on after the reason."""
    return reason is not None and (reason == BY_AN_OPERATOR or reason.startswith(("cancelled: ", "cancelled; ")))


def branch_was(branch_id: str, what: str) -> str:
    return f"cancelled: its branch {branch_id} was {what}"


def from_branch(branch_id: str, reason: str) -> str:
    """The reason of the runs above a branch that is undone for this one."""
    if is_a_cancel(reason):
        return branch_was(branch_id, reason)
    return f"{reason} (in the branch {branch_id})"
