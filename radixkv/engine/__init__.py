"""The adapter to SGLang. Apart from the patches, no other part of a server imports it."""
