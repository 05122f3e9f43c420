"""Opt-in support for other libraries. Importing one of these modules registers it."""
