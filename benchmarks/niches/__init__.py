"""Jobs other than training a network of large matrices: physics, LoRA and splats."""
