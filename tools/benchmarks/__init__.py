"""celerybus beside its peers, as it grows, and feature by feature."""
