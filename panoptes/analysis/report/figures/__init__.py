"""The report's charts. Each function gives a matplotlib figure, or None if it has no data."""
