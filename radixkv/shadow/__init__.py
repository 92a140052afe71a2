"""The cache without tensors, for shadow mode and the simulator."""
