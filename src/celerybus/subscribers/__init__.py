"""Subscribers: functions that react to events, one at a time or in batches."""
