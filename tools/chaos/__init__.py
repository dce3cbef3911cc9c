"""The chaos run: steady work, seeded faults, and an audit. See docs/chaos.md."""
