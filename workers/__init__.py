"""The Celery app and its processes. `python -m workers ROLE` starts one."""
