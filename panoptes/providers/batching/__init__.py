"""The two batch APIs, behind `providers.batches.BatchClient`."""
