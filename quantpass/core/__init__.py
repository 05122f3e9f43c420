"""Layer 1: plain values and plumbing. Nothing here knows a module or a graph."""
