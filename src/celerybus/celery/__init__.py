"""All that knows Celery's and kombu's insides."""
