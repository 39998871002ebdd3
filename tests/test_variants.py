"""Each way of calling an update gives the float64 reference's result: jitted or not, on NumPy or JAX arrays."""

import chex
import numpy as np

import adablock_optax as ab
from tests import reference
from tests.helpers import normal, relative


class TestVariants(chex.TestCase):
    def check(self, solver):
        tx, gradients = ab.scale_by_adablock(block_size=4, solver=solver), normal(12, 8, 3)
        state, update = self.variant(tx.init)(gradients[0]), self.variant(tx.update)
        for gradient in gradients:
            found, state = update(gradient, state)
        expected = reference.directions(gradients, reference.runs((8, 3), 4, 0))[-1]
        chex.assert_type(found, np.float32)
        chex.assert_trees_all_close(*relative(found, expected), rtol=0, atol=1e-3)

    @chex.all_variants
    def test_native(self):
        self.check("native")

    @chex.all_variants
    def test_eigh(self):
        self.check("eigh")
