"""What each axis of each leaf does, read from a model's forward pass."""
