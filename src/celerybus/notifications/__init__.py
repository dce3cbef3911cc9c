"""Notifications: logging one, and sending it by its channel."""
