"""Layer 7: opt-in support for other libraries. Importing one of these modules registers it."""
