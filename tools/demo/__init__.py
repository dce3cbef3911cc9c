"""`python -m demo`: the shop on a real worker and beat, with local servers for its mail and providers."""
