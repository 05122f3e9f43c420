"""Benchmarks that take minutes. Each has a make target, and prints its table for docs/performance.md."""
