"""Workflows: ordinary functions whose steps commit one by one, and are undone in reverse if one fails."""
