"""What the demo does. The shop is the one in `app/`, unchanged, and the worker and beat are plain Celery's."""

from collections.abc import Callable
from contextlib import closing
from datetime import date
from threading import Event

from app import bus, emit
from app.commerce import import_catalogue, place_order
from app.db import Session, engine
from app.events import OrderPlaced
from app.models import Brand, Product, Seller
from demo.records import Records
from demo.stage import PRODUCTS, Stage
from demo.timeline import JOB, Timeline
from harness import Process, celery_beat, celery_worker, wait_until

PATIENCE = 120


class Story:
    def __init__(self, stage: Stage, interrupted: Event) -> None:
        self._stage, self._interrupted = stage, interrupted
        self._records = Records(engine)
        self._timeline = Timeline(stage, self._records)
        self._processes: list[Process] = []

    def play(self) -> dict[str, bool]:
        """Returns each claim, and whether it came true."""
        folder = self._stage.folder
        with closing(bus.runtime):
            self._open_the_shop()
            with (
                celery_worker("app", folder, None, "--concurrency=2") as worker,
                celery_beat("app", folder) as beat,
            ):
                self._processes = [worker, beat]
                try:
                    return self._trade()
                finally:
                    self._timeline.show(everything=True)

    def _open_the_shop(self) -> None:
        bus.migrate()
        with Session.begin() as session:
            session.add(Seller(id="seller", payout_account="account"))
            session.add(Brand(name="Long Forgotten", email="brand@example.com", created_on=date(2020, 1, 1)))
        self._records.miss_a_tick(JOB)
        self._timeline.note("celery", "a worker and a beat start, on SQLite; the last nightly tick was missed")

    def _trade(self) -> dict[str, bool]:
        stage, records, note = self._stage, self._records, self._timeline.note
        catalogue = [Product(id=f"p{n}", title=f"Teapot no. {n}", price=1900, stock=5) for n in range(PRODUCTS)]
        with Session.begin() as session:
            import_catalogue(session, catalogue)
        note("shop", f"imports {PRODUCTS:,} products (LOWEST)")

        self._wait("the import to get under way", lambda: stage.indexed() >= PRODUCTS // 5)
        stage.erp.status = 503
        note("erp", "goes down")
        placed_at = note("shop", f"places an order (CRITICAL), with {stage.indexed():,} products indexed")
        with Session.begin() as session:
            order = place_order(session, email="ada@example.com", country="GB", seller_id="seller", basket={"p1": 2})
        self._wait("the confirmation", lambda: stage.mail.messages)

        note("shop", "emits the same order again")
        emit(OrderPlaced(id=order.id))
        self._wait("the ERP's sync to retry", lambda: len(stage.erp.requests) >= 4)
        stage.erp.status = 200
        note("erp", "comes back")

        self._wait("the job", lambda: any(tick.name == JOB for tick in records.finished_ticks()))
        self._wait("all work to end", records.is_idle)
        return self._timeline.verdicts(order.id, placed_at)

    def _wait(self, what: str, condition: Callable[[], object]) -> None:
        def look() -> object:
            if self._interrupted.is_set():
                raise KeyboardInterrupt
            if not all(process.running for process in self._processes):
                raise TimeoutError(f"A process ended while waiting for {what}")
            self._timeline.show()
            return condition()

        try:
            wait_until(look, PATIENCE, what, interval=0.1)
        except TimeoutError as error:
            logs = [f"--- {' '.join(process.command[3:])}\n{process.log[-4000:]}" for process in self._processes]
            raise SystemExit("\n".join([*logs, f"The demo failed. {error}"])) from None
