"""Brings offloaded weights to the compute device just before their use. docs/offload.md has the design."""
