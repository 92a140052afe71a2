"""Starts and drives real servers, for tests, benchmarks, the demo and the self-test."""
