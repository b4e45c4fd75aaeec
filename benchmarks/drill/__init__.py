"""Real jobs that go wrong, and the notifications that they cause."""
