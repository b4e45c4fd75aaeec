"""What runs on every step: the wrappers in torch, and the state of the step in progress."""
