"""What an operator can see and do. The command line, the dashboard and the metrics are faces on `Operations`."""

from celerybus.operations.changes import Operations
from celerybus.operations.directory import NotFound
from celerybus.operations.mending import Selection
from celerybus.operations.replays import Replay
from celerybus.operations.views import Views
from celerybus.store.operating.access import Unavailable
from celerybus.store.statistics import DURATION_BOUNDS
from celerybus.store.tables import Kind

__all__ = ["DURATION_BOUNDS", "Kind", "NotFound", "Operations", "Replay", "Selection", "Unavailable", "Views"]
