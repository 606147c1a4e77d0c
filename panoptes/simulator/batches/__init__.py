"""The two batch APIs."""
