"""Target: the hash of an image, a sound or a video."""
