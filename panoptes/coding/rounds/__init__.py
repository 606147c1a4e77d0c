"""Rounds of coding by people: who gets which answers, and what came back."""
