"""Reading models and batches, without running them."""
