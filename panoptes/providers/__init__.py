"""The clients for model APIs: requests, replies, failures, batches and prices."""
