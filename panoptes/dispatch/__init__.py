"""The engine: one scheduler, budget and stream of events over three backends."""
