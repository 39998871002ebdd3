"""The manual's recipes, each against tuned Adam."""
