"""Where calls are made: on threads, on a Celery fleet, or in providers' batches."""
