"""The forms in which the second moment V is stored: packed floats, and integer codes."""
