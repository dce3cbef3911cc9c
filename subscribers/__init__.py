"""One file for each concern. A subscriber is only a trigger: what changes data is in `tasks`."""
