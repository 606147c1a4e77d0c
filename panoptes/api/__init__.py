"""The documented functions: the one place where stages are joined to the engine."""
