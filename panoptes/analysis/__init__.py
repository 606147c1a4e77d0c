"""Stage 4: agreement, effects and the report."""
