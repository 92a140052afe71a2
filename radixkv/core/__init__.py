"""What the scheduler, the HTTP process and the router share: keys, scopes, layouts and messages."""
