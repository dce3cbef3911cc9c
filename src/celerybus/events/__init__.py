"""Events: emitting them, and the subscribers that react to them."""
