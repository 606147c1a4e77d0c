"""The data model, defined once. No I/O; only the standard library and msgspec."""
