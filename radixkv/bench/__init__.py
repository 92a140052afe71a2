"""Benchmarks, with a file or a folder for each subject."""
