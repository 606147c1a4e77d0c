"""Flower, with task counts that follow the logs, and a page for sweeps."""
