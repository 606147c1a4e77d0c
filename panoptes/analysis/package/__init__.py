"""A replication package: a study, its report, and the means to check both."""
