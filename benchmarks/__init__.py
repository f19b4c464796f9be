"""Benchmarks against other libraries. Run `python -m benchmarks --help` from the checkout."""
