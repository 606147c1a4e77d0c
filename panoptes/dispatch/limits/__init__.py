"""Rate limits: what a call is charged, and the buckets that a pool of calls shares."""
