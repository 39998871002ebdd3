"""The inside of the package. Every public name is in `adablock_optax` itself."""
