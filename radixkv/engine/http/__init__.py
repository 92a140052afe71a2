"""The adapter between SGLang's HTTP process and `radixkv.server`."""
