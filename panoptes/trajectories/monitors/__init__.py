"""Monitors: models that score an agent's stored actions for suspicion."""
