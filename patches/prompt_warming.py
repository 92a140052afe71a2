"""Target: the Messages API's `max_tokens`."""
