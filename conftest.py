"""The names that the docstrings' examples use."""

import jax
import optax
import pytest

import adablock_optax as ab


@pytest.fixture(autouse=True, scope="session")
def example_names(doctest_namespace: dict) -> None:
    """Spares each example its imports."""
    doctest_namespace.update(ab=ab, jax=jax, jnp=jax.numpy, optax=optax)
