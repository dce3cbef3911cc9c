"""Sends: a channel's turn at a notification."""
