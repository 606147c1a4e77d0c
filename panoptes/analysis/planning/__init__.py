"""Planning a study: its power, its sample size, when to stop, and its preregistration."""
