"""With this folder on PYTHONPATH, Celery's pools behave as on macOS."""

from billiard import context
from celery import platforms

context._default_context._default_context = context.SpawnContext()  # whatever Celery's own setting says
platforms.set_pdeathsig = lambda name: None  # a pool process is not ended with its worker
