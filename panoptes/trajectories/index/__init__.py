"""Thin documents about runs and their samples, for listing with or without Mongo."""
