"""What a pool process does: it claims deliveries, runs them and records how they ended."""
