"""The stages that every AdaBlock optimizer chains: moments, then mask and clip, then precondition."""
