"""Solutions: editable scripts of solved tasks, and replaying them."""
