"""A Django project with one model, on celerybus, plain Celery or Procrastinate."""
