"""The current phase, and the clock of the device that stamps it."""
