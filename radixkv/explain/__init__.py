"""`radixkv explain`: why two prompts do not share a prefix."""
