"""The append-only logs: reading, writing, locking and checking them."""
