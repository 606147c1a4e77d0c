"""Stage 4: agreement, rates and effects, and the report. `docs/statistics.md` has the methods."""
