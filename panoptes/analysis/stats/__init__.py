"""Estimates, intervals and tests. Nothing here reads a file or writes a sentence."""
