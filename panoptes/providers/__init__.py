"""One client per API, the classes of failure, and prices."""
