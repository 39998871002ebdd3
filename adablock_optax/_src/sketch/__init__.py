"""ADA-FD: full-matrix AdaGrad from a Frequent Directions sketch of the gradients."""
