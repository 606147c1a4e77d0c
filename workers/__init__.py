"""The Celery app and its task bodies. Start a role with `python -m workers ROLE`."""
