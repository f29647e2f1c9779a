"""The task interface, the optimizer and the local training loop."""
