"""The study folder: reading specs and tables, reading and appending logs."""
