"""Blind sheets: their rows, and a writer for each format."""
