"""What a run did from start to end: reading its record, and summing it up."""
