"""The benchmarks behind docs/performance.md. They run from a checkout, and are not installed."""
