"""The step in progress, and when it ends."""
