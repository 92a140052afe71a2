"""Prompt caching as clients ask for it: breakpoints, named caches, pins, and invalidation."""
