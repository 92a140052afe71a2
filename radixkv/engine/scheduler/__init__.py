"""The adapter between SGLang's scheduler process and the cache manager."""
