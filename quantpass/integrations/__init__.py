"""Layer 7: support for other libraries. Each module registers itself, and is imported when its library is."""
