"""A view inside the optimizer's state."""
