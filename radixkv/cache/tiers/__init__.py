"""The tiers below host memory, with one file for each medium."""
