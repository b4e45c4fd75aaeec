"""The size and cost of a model before it is trained."""
