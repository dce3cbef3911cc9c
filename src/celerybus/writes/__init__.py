"""Emits, notifications and starts: each is checked in full first, and then only inserts rows."""
