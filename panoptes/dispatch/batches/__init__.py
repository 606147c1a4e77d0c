"""Buying a job through the providers' batch APIs."""
