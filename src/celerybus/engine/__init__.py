"""Runs handlers of any kind. This level holds what both kinds of process use."""
