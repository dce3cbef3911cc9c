"""One file for each cron job. A job only finds the work: what changes data is in `tasks`."""
