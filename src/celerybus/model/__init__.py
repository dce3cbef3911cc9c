"""Plain values and their checks, with no I/O."""
