"""All that we use of the private parts of Celery and billiard: two ways to resize a pool that they do not offer."""

from typing import Any


def resize_threads(pool: Any, by: int) -> None:
    pool.limit = pool.executor._max_workers = pool.limit + by


def undo_grow(pool: Any) -> None:
    """Forget a process that could not be started. `shrink` would look for an idle one to end."""
    pool._pool._processes -= 1
    if pool._pool._putlock:
        pool._pool._putlock.shrink()
