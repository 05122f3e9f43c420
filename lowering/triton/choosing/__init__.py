"""Autotunes GPU kernels: each candidate is built alone, checked against the op's PyTorch definition, and timed."""
