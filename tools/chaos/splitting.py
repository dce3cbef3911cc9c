"""A workflow with branches, a wait and cancels. `books.fate_of_split` says how each run must end."""

from collections.abc import Callable
from typing import Any

from celerybus import Bus, Context, Event, PermanentError, Run
from chaos import books
from chaos.releases import renamed
from chaos.traces import call_out, effect


def _act(ctx: Context, what: str, subject: int) -> int:
    call_out(what, subject, ctx.idempotency_key)
    ctx.session.execute(*effect(what, subject))
    return subject


def open_split(ctx: Context, order: int, run_id: str) -> int:
    ctx.emit("split.opened", {"id": order, "run": run_id})
    return _act(ctx, "opened", order)


def close_split(ctx: Context, order: int) -> None:
    _act(ctx, "undo opened", order)


def pack(ctx: Context, parcel: tuple[int, int]) -> tuple[int, int]:
    order, number = parcel
    _act(ctx, f"packed {number}", order)
    if books.fate_of_split(order) == "fails" and number == books.PARCELS - 1:
        raise PermanentError("The parcel cannot be packed.")
    return parcel


def unpack(ctx: Context, parcel: tuple[int, int]) -> None:
    _act(ctx, f"undo packed {parcel[1]}", parcel[0])


def receive(ctx: Context, order: int) -> int:
    return _act(ctx, "received", order)


def send_back(ctx: Context, order: int) -> None:
    _act(ctx, "undo received", order)


def declare(bus: Bus) -> Callable[[Run, int], int]:
    @bus.workflow(**renamed("await_label"))
    def await_label(run: Run, order: int) -> int:
        label = run.wait_for("label.printed", match={"id": order})
        return run.step(receive, label.data["id"], compensate=send_back)

    @bus.workflow(key="order", once=True, cancel_on={"split.withdrawn": "id"}, threads=4, **renamed("split"))
    def split(run: Run, order: int) -> int:
        run.step(open_split, order, run.id, compensate=close_split)
        label = run.spawn(await_label, order)
        run.map(pack, [(order, number) for number in range(books.PARCELS)], concurrency=2, compensate=unpack)
        return label.result()

    @bus.subscriber("split.opened", **renamed("answer_split"))
    def answer_split(event: Event[Any], ctx: Context) -> None:
        order = event.data["id"]
        match books.fate_of_split(order):
            case "is withdrawn":
                ctx.emit("split.withdrawn", {"id": order})
            case "is cancelled":
                ctx.cancel(event.data["run"])
            case _:  # before, during or after the start of the wait
                ctx.emit("label.printed", {"id": order}, delay=order % 3 / 2)

    return split
