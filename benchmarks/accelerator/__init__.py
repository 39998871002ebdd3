"""The check of a GPU or a TPU, which fits in one short visit to it."""
