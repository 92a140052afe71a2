"""The cache manager. It imports neither torch nor SGLang. Start reading at `base`."""
