"""The ready-made optimizers, each a short chain of the stages."""
