"""Lets the card choose its kernels: each candidate is built alone, checked against the definition, and timed."""
