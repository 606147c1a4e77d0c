"""Models compared with people: distances from a reference, and whether its effects replicate."""
