"""LeNet-5 with its convolutions rearranged for a CPU, where that halves a step. It is the same function."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.tasks.lenet import LeNet


def _first_layer(images: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves and pools, from `[batch, 28, 28, 1]` to `[batch, 12, 12, outputs]`.

    Each 2 × 2 square of pixels becomes four channels. Each of the four places in a pooling window gets its own shifted
    copy of the kernel, so that pooling is a maximum over channels.
    """
    batch, outputs = len(images), kernel.shape[-1]
    squares = images.reshape(batch, 14, 2, 14, 2).swapaxes(2, 3).reshape(batch, 14, 14, 4)
    shifted = [
        jnp.pad(kernel, ((down, 1 - down), (right, 1 - right), (0, 0), (0, 0))) for down, right in np.ndindex(2, 2)
    ]
    kernels = jnp.concatenate(shifted, -1).reshape(3, 2, 3, 2, -1).swapaxes(1, 2).reshape(3, 3, 4, -1)
    places = jax.lax.conv_general_dilated(squares, kernels, (1, 1), "VALID", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    return places.reshape(batch, 12, 12, 4, outputs).max(3)


def _second_layer(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Convolves and pools, from `[batch, 12, 12, inputs]` to `[batch, 4, 4, outputs]`.

    A 12 × 12 picture has 84 frequencies, and at each the convolution is one product of complex matrices. Real and
    imaginary parts lie side by side, and the Fourier transforms are products with constant matrices.
    """
    batch, (inputs, outputs) = len(x), kernel.shape[2:]
    waves = np.fft.rfft2(np.eye(144).reshape(12, 12, 12, 12)).reshape(12, 12, 84).transpose(2, 0, 1)
    forward = np.stack([waves.real, waves.imag], 1).astype(x.dtype)  # [frequency, part, row, column]
    units = np.eye(84).reshape(84, 1, 12, 7) * np.array([1, 1j]).reshape(2, 1, 1)
    backward = np.fft.irfft2(units)[..., :8, :8].astype(x.dtype)

    spectrum = forward.reshape(168, 144) @ x.transpose(1, 2, 3, 0).reshape(144, -1)
    real, imaginary = (jnp.tensordot(forward[:, part, :5, :5], kernel) for part in (0, 1))
    conjugate = jnp.block([[real, -imaginary], [imaginary, real]])  # [84, 2 × inputs, 2 × outputs]
    product = conjugate.mT @ spectrum.reshape(84, 2 * inputs, batch)
    pixels = backward.reshape(168, 64).T @ product.reshape(168, -1)
    return pixels.reshape(4, 2, 4, 2, outputs, batch).max((1, 3)).transpose(3, 0, 1, 2)


class Conv(nn.Module):
    """Holds a convolution's parameters as `nn.Conv` does."""

    @nn.compact
    def __call__(self, inputs: int, outputs: int) -> tuple[jax.Array, jax.Array]:
        """The kernel and the bias."""
        kernel = self.param("kernel", nn.initializers.lecun_normal(), (5, 5, inputs, outputs))
        return kernel, self.param("bias", nn.initializers.zeros, (outputs,))


class FastLeNet(LeNet):
    """It has `LeNet`'s parameters."""

    @nn.compact
    def logits(self, x: jax.Array, train: bool = False) -> jax.Array:
        """The class scores."""
        for layer, width in zip((_first_layer, _second_layer), self.widths[:2], strict=True):
            kernel, bias = Conv()(x.shape[-1], width)
            x = layer(x, kernel) + bias
        return nn.Dense(self.classes)(nn.relu(nn.Dense(self.widths[2])(x.reshape(len(x), -1))))
