"""A study as arrays: where each response sits in the design, and what coders made of it."""
