"""AdaBlock from its definition, in NumPy float64, one block at a time. It shares no code with the package."""

import itertools

import numpy as np

FLOOR32 = 8 * float(np.finfo(np.float32).eps)
FLOOR64 = 8 * float(np.finfo(np.float64).eps)


def runs(shape, size, axes):
    """The blocks of `Blocks(size, axes)`, as lists of flat indices."""
    axes = [axis % len(shape) for axis in np.atleast_1d(axes)]
    others = [axis for axis in range(len(shape)) if axis not in axes]
    blocks = []
    for fixed in itertools.product(*(range(shape[axis]) for axis in others)):
        run = []
        for moving in itertools.product(*(range(shape[axis]) for axis in axes)):
            index = dict(zip(others + axes, fixed + moving, strict=True))
            run.append(int(np.ravel_multi_index([index[axis] for axis in range(len(shape))], shape)))
        step = size or len(run)
        blocks += [run[start : start + step] for start in range(0, len(run), step)]
    return blocks


def groups(labels):
    return [list(np.flatnonzero(np.ravel(labels) == label)) for label in np.unique(labels)]


def singletons(shape):
    return [[index] for index in range(int(np.prod(shape)))]


def lifts(matrix, eps, bounds, floor):
    """What each coordinate is scaled up by: as far as takes Adam's denominator to √(32 floor × trace)."""
    variances, level = np.diag(matrix), np.sqrt(32 * floor * np.trace(matrix))
    factors = np.ones(len(matrix))
    for i in np.flatnonzero((variances > 0) & (variances < level**2)):
        factors[i] = max(1, np.clip(1 / (np.sqrt(variances[i]) + eps), *bounds) / np.clip(1 / level, *bounds))
    return factors


def solve(matrix, direction, eps=1e-8, bounds=(0, np.inf), peaks=0.0, floor=FLOOR32):
    """Returns clip((matrix^½ + eps I)⁻¹) direction, after the lift and the floor, and the eigenvalues used."""
    factors, unseen = lifts(matrix, eps, bounds, floor), np.diag(matrix) == 0
    lifted = matrix * np.outer(factors, factors)
    for i in np.flatnonzero(factors > 1):
        lifted[i, i] = (factors[i] * (np.sqrt(matrix[i, i]) + eps) - eps) ** 2
    values, vectors = np.linalg.eigh(lifted)
    denominators = np.sqrt(np.maximum(values, floor * np.trace(matrix))) + eps

    by_rank = np.sort(np.where(unseen, factors.max(), factors))[::-1]
    values = np.maximum(np.maximum(denominators / by_rank - eps, 0) ** 2, peaks)
    if np.any(peaks):
        denominators = np.maximum(denominators, by_rank * (np.sqrt(values) + eps))
    gains = np.clip(1 / denominators, bounds[0], bounds[1] / factors.max())
    return np.where(unseen, 0, vectors @ (gains * (vectors.T @ (factors * direction)))), values


def directions(
    gradients,
    blocks,
    b1=0.9,
    b2=0.999,
    eps=1e-8,
    *,
    correct=True,
    nesterov=False,
    belief=False,
    amsgrad=False,
    bounds=lambda t: (0, np.inf),
    selected=lambda t: True,
    floor=FLOOR32,
):
    """The preconditioned direction at every step, for gradients shaped [steps, *leaf]. b2=None sums."""
    flat = np.asarray(gradients, np.float64).reshape(len(gradients), -1)
    result = np.full_like(flat, np.nan)
    for block in blocks:
        m, v, peaks = 0.0, 0.0, 0.0
        for t, g in enumerate(flat[:, block], start=1):
            m = b1 * m + (1 - b1) * g
            outer = np.outer(g - m, g - m) if belief else np.outer(g, g)
            v = v + outer if b2 is None else b2 * v + (1 - b2) * outer
            v_hat = v / (1 - b2**t) if correct else v
            now, ahead = (1 - b1**t, 1 - b1 ** (t + 1)) if correct else (1, 1)
            m_hat = b1 * m / ahead + (1 - b1) * g / now if nesterov else m / now
            v_hat = v_hat if selected(t) else np.diag(np.diag(v_hat))
            result[t - 1, block], values = solve(v_hat, m_hat, eps, bounds(t), peaks, floor)
            peaks = values if amsgrad else 0.0
    return result.reshape(np.shape(gradients))


def pack(matrix, slots):
    """One block in the stored form."""
    n = len(matrix)
    return np.array([[matrix[i, (i + k) % n] for k in range(slots)] for i in range(n)])


def packed_sums(gradients, blocks, decay=1.0, weight=1.0):
    """V after these gradients, in its stored form."""
    slots, history = max(map(len, blocks)) // 2 + 1, np.asarray(gradients, np.float64).reshape(len(gradients), -1)
    weights, packed = weight * decay ** np.arange(len(history))[::-1], np.zeros((history.shape[1], slots))
    for block in blocks:
        packed[block] = pack(history[:, block].T * weights @ history[:, block], slots)
    return packed.reshape(*gradients.shape[1:], slots)


def with_spectrum(rng, values):
    """A random symmetric matrix with these eigenvalues."""
    basis, _ = np.linalg.qr(rng.normal(size=(len(values), len(values))))
    return basis * values @ basis.T


def matrix_root(matrix):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T


def frequent_directions(gradients, size, delta=1.0, compensate=False, decay=1.0):
    """Yields the dense H, SᵀS, Δ and σ after each gradient, by an SVD of the whole sketch."""
    flat = np.asarray(gradients, np.float64).reshape(len(gradients), -1)
    width = flat.shape[1]
    sketch, escaped = np.zeros((size, max(width, size))), 0.0
    for gradient in flat:
        sketch *= np.sqrt(decay)
        sketch[-1, :width] = gradient
        _, values, rows = np.linalg.svd(sketch, full_matrices=False)
        sketch = np.sqrt(np.maximum(values**2 - values[-1] ** 2, 0))[:, None] * rows
        escaped, kept, identity = decay * escaped + values[-1] ** 2, (sketch.T @ sketch)[:width, :width], np.eye(width)
        metric = (
            matrix_root(kept + (escaped + delta**2) * identity) if compensate else delta * identity + matrix_root(kept)
        )
        yield metric, kept, escaped, values[-1] ** 2


def decode(variances, codes, shrunk=True):
    """One block's V from its variances and its `[size, slots]` codes. Each row of F is rebuilt from the right."""
    n, levels, stream = len(variances), np.iinfo(codes.dtype).max + 1, codes.ravel().astype(float)
    factor = np.eye(n)
    for i in range(n):
        for k in reversed(range(i)):
            code = stream[i * (i - 1) // 2 + k]
            factor[i, k] = code / (levels - abs(code)) * np.abs(factor[i, k + 1 :]).max()
        factor[i] *= np.sqrt(float(variances[i])) / np.linalg.norm(factor[i])
    matrix, share = factor @ factor.T, shrunk * 2 * codes.shape[1] / levels**2
    return (1 - share) * matrix + share * np.diag(np.diag(matrix))


def next_codes(variances, codes, gradient, seeds, decay):
    """The block's variances and codes after a gradient, by a fresh Cholesky factorization."""
    matrix = decay * decode(variances, codes, shrunk=False) + (1 - decay) * np.outer(gradient, gradient)
    factor, levels, stream = np.linalg.cholesky(matrix), np.iinfo(codes.dtype).max + 1, np.zeros(codes.size)
    for i, k in zip(*np.tril_indices(len(matrix), -1), strict=True):
        bits = int(seeds[i]) * pow(0x93D765DD, int(i - k), 2**32) % 2**32
        noise = (bits / 2**32 + 0.5) % 1 - 0.5
        share = factor[i, k] / (abs(factor[i, k]) + np.abs(factor[i, k + 1 :]).max())
        stream[i * (i - 1) // 2 + k] = np.clip(np.round(levels * share + noise), 1 - levels, levels - 1)
    return np.diag(matrix), stream.reshape(codes.shape).astype(codes.dtype)


def seed(step, position):
    def scrambled(bits):
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
            bits = (bits ^ bits >> shift) * multiplier % 2**32
        return bits

    return scrambled((int(position) + scrambled(step)) % 2**32)


def second_moments(gradients, b2=0.999):
    """The whole V of a leaf, with no bias correction."""
    flat = np.asarray(gradients, np.float64).reshape(len(gradients), -1)
    return (flat.T * (1 - b2) * b2 ** np.arange(len(flat))[::-1]) @ flat


def newton_schulz(matrix):
    x = matrix / np.linalg.norm(matrix)
    left, values, right = np.linalg.svd(x, full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def _turn(gram, basis):
    """W for one tile: a damped Jacobi angle for each pair, cut to 0.75 by four steps of the power method."""
    size, d = len(gram), np.abs(np.diag(gram)) + 1e-12 / len(gram)
    angles = np.zeros_like(gram)
    for i, j in itertools.permutations(range(size), 2):
        angles[i, j] = gram[i, j] * (d[j] - d[i]) / ((d[j] - d[i]) ** 2 + 0.3 * d[i] * d[j])
    square, turn = angles @ angles, np.eye(size) - (basis.T @ basis - np.eye(size)) / 2
    if not square.any():
        return turn
    vector = np.linalg.matrix_power(square / np.abs(square).max(), 3)[np.argmin(np.diag(square))]
    longest = np.sqrt(np.linalg.norm(square @ vector) / np.linalg.norm(vector))
    angle = min(longest, 0.75)
    return turn + np.sin(angle) * angles / longest + (1 - np.cos(angle)) * square / longest**2


def rotated_directions(gradients, sides, b1, b2, *, decay=None, every=1, tile=None, blocks=None, floor=FLOOR32, tilt=0):
    """The rotation of docs/maths.md around Adam, for gradients `[steps, inputs, outputs]` with no spike and no zeros.

    With no `decay` it is an alias's: the momentum is turned, held and looks ahead, and V may have `blocks`. A side with
    tiles of length `tile` has one block-diagonal basis.
    """
    gradients, is_alias, decay = np.asarray(gradients, np.float64), decay is None, decay or b2
    shape = gradients.shape[1:]
    rotated = [side for side, name in enumerate(("inputs", "outputs")) if sides in (name, "both")]
    bases, grams = [np.eye(n) for n in shape], [np.zeros((n, n)) for n in shape]
    m, v, found = np.zeros(shape), np.zeros((np.prod(shape),) * 2), []
    for t, g in enumerate(gradients, start=1):
        x, rate = bases[0].T @ g @ bases[1], (1 - decay) / (1 - decay**t)
        memories = [np.diag(gram).copy() for gram in grams]
        for side in rotated:
            y = x if side else x.T
            others = (y**2).sum(1) / (y**2).sum()
            others = (1 - rate) * memories[1 - side] + rate * others if len(rotated) == 2 else others
            new = y.T @ np.diag(1 / others) @ y
            grams[side] = (1 - rate) * grams[side] + rate * new / np.trace(new)
        for side in rotated if t <= 80 or t % every == 0 else ():
            turn, length = np.eye(shape[side]), tile or shape[side]
            for own in (slice(start, start + length) for start in range(0, shape[side], length)):
                turn[own, own] = _turn(grams[side][own, own], bases[side][own, own])
            bases[side], grams[side] = bases[side] @ turn, turn.T @ grams[side] @ turn
            grams[side] /= np.trace(grams[side])
            m = m if not is_alias or (blocks and t <= 2 * len(blocks[0])) else m @ turn if side else turn.T @ m
        if is_alias and t > 1:
            factors = np.minimum(1, np.sqrt(np.diag(v).reshape(shape) / (1 - b2 ** (t - 1))) / np.abs(m))
            m = m * (factors.min(0) if sides == "outputs" else factors)

        x = bases[0].T @ g @ bases[1]
        m, v = b1 * m + (1 - b1) * x, b2 * v + (1 - b2) * np.outer(x, x)
        ahead = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * x / (1 - b1**t) if is_alias else m / (1 - b1**t)
        step = np.zeros(m.size)
        for block in blocks or singletons(shape):
            step[block] = solve(v[np.ix_(block, block)] / (1 - b2**t), ahead.ravel()[block], floor=floor)[0]
        if tilt:
            spectrum = np.diag(grams[1])
            tilted = step.reshape(shape) / (spectrum / spectrum.mean() + 1e-3) ** tilt
            step = tilted * np.linalg.norm(step) / np.linalg.norm(tilted)
        found.append(bases[0] @ step.reshape(shape) @ bases[1].T)
    return np.array(found)
