"""Erasing one person's data, wherever the bus keeps it."""
