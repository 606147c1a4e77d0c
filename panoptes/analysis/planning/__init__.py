"""Before the data are in: how many answers it takes, the frozen plan, and when to stop."""
