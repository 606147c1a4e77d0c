"""A study's answers as `.eval` archives."""
