"""With this folder on PYTHONPATH, Celery's pools behave as on macOS."""

import billiard
from celery import platforms

billiard.set_start_method("spawn")  # whatever Celery's own setting says
platforms.set_pdeathsig = lambda name: None  # a pool process is not ended with its worker
