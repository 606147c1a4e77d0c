"""Turning a study's factors into vignettes, and those into the calls to make."""
