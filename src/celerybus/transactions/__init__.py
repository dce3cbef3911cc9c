"""The transactions that writes join and that handlers work in."""
