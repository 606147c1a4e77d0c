"""Finding, reading and writing archives, on disk or on S3."""
