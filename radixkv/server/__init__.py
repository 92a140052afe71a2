"""radixkv's HTTP layer: keys, prompt caching, billing, the decision log and our routes."""
