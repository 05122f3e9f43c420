"""Writes the tables and the chart of docs/performance.md and the README."""
