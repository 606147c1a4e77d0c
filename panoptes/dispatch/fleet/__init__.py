"""The wire to a Celery fleet on Redis, and the processes of a private one."""
