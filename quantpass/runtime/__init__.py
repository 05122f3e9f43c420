"""Layer 2: our torch ops, and what the tensor subclasses have in common."""
