"""The figures of docs/explanation/performance.md. `python -m benchmarks --help` lists the parts."""
