"""Coders that are not people: rules and models."""
