"""Answers made elsewhere: reading them, and working out which the log does not have yet."""
