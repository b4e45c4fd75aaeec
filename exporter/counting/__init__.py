"""From a live model to its cost in FLOPs. It runs once for each new kind of batch."""
