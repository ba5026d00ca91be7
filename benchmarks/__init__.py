"""Benchmarks, each a module to run with `python -m`. docs/benchmarks.md has their current figures."""
