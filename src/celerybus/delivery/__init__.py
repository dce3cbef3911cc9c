"""Runs opaque handlers: wake-ups, fan-out, slices, retries, heartbeats and supervision."""
