"""Small tools that every other folder uses. They know nothing of blocks."""
