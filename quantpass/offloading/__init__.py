"""Layer 2: keeps weights off the compute device, and copies each in just before its use. See docs/offload.md."""
