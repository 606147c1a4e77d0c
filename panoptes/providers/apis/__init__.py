"""One module for each API: its requests, its replies and its batches."""
