"""Everything over Inspect's .eval archives."""
