"""The models that are trained, and what they say about the run."""
