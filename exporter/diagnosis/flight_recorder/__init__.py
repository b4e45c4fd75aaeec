"""Naming a hang's culprits from the dumps of torch's flight recorder."""
