"""The engine: feeding, limits, retries, budget and progress, embedded or on a fleet."""
