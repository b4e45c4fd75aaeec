"""The cost of a model before any call of it has been measured."""
