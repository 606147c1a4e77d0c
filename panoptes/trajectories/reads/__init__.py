"""Reading a sample: its actions and costs, and where each harness keeps outcomes and verdicts."""
