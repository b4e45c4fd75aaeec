"""Scoring a data set with a model."""
