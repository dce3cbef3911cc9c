"""Celery imports this in a pool process that was spawned, and not forked. It gives that process its bus."""

from celerybus.celery.attach import attachments
from celerybus.celery.pool import import_application

_parent = import_application()
if not any(attachment.join(_parent) for attachment in list(attachments)):
    raise SystemExit(
        "celerybus: this pool process was spawned, and importing the application did not make its Bus. "
        "Make the Bus as a module is imported, and not under `if __name__ == '__main__'`."
    )
