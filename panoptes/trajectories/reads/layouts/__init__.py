"""Where each harness keeps outcomes, tasks, substeps and verdicts in a sample."""
