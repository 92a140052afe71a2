"""Traces and request logs: reading them, recording them, and turning them into block ids."""
