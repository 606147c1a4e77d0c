"""A Celery fleet on Redis, as the run that uses it sees it."""
