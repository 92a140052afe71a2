"""Target: none. The HTTP layer drops the billing line from a request's body."""
