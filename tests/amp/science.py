"""Programs from outside deep learning, which half precision would spoil for next to no gain.

Each gives a function and its arguments. The gradient is taken in the first argument.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from tests.helpers import normal


def uniform(seed, *shape):
    return jnp.asarray(np.random.default_rng(seed).uniform(size=shape), jnp.float32)


def orthogonal(seed, *shape):
    return jnp.asarray(np.linalg.qr(np.asarray(normal(seed, *shape)))[0])


def reprojection():
    camera = jnp.array([[1000.0, 0, 960], [0, 1000, 540], [0, 0, 1]])
    points = normal(0, 512, 3) + jnp.array([0, 0, 6.0])

    def project(points):
        rays = points @ camera.T
        return rays[:, :2] / rays[:, 2:]

    seen = project(points) + 0.5 * normal(1, 512, 2)
    return lambda points: jnp.mean((project(points) - seen) ** 2), (points,)


def rotations():
    def bonds(points, turns):
        moved = lax.scan(lambda p, turn: (p @ turn, None), points, turns)[0]
        return jnp.diff(moved, axis=0)

    return bonds, (50 + normal(0, 64, 3), orthogonal(1, 20, 3, 3))


def thin_gaussians():
    """A covariance is projected and inverted, as in splatting."""
    turns, offsets = orthogonal(0, 256, 3, 3), normal(1, 256, 2)
    jacobian = jnp.array([[100.0, 0, -10], [0, 100, 5]])

    def opacity(scales):
        axes = turns * scales
        conic = jnp.linalg.inv(jacobian @ (axes @ axes.mT) @ jacobian.T + 0.3 * jnp.eye(2))
        return jnp.exp(-0.5 * jnp.einsum("ni,nij,nj->n", offsets, conic, offsets))

    return opacity, (jnp.array([0.3, 0.003, 0.003]),)


def ssim():
    bell = np.exp(-((np.arange(11) - 5) ** 2) / 4.5)
    window = np.tile(np.outer(bell, bell) / bell.sum() ** 2, (3, 1, 1, 1)).astype(np.float32)
    blur = lambda x: lax.conv_general_dilated(x, window, (1, 1), "VALID", feature_group_count=3)
    rows, columns = np.mgrid[:32, :32] / 32
    target = jnp.tile(jnp.float32(0.55 + 0.25 * np.sin(3 * columns + 2 * rows)), (1, 3, 1, 1))

    def loss(image):
        a, b = blur(image), blur(target)
        variances = blur(image * image) - a**2 + blur(target * target) - b**2
        return 1 - jnp.mean((2 * (blur(image * target) - a * b) + 9e-4) / (variances + 9e-4))

    return loss, (target + 0.02 * normal(0, *target.shape),)


def laplacian(rank, channels, groups=1):
    side, kernel = (64, 24, 12)[rank - 1], np.zeros((3,) * rank, np.float32)
    for axis in range(rank):
        kernel[(1,) * axis + (slice(None),) + (1,) * (rank - 1 - axis)] += [1, -2, 1]
    mixing = np.eye(channels) if groups == 1 else np.ones((channels, 1))
    stencil = np.multiply.outer(mixing, kernel).astype(np.float32)
    wave = functools.reduce(np.multiply.outer, [np.sin(np.pi * np.arange(side) / side)] * rank)
    field = jnp.float32(np.multiply.outer(1 + np.arange(channels), wave))[None]
    apply = functools.partial(
        lax.conv_general_dilated,
        window_strides=(1,) * rank,
        padding="VALID",
        feature_group_count=groups,
    )
    return lambda field: apply(field, stencil), (field,)


def laplacian_of_channels(apply):
    fields = jnp.sin(jnp.linspace(0, 3, 24)[:, None] + jnp.linspace(0, 2, 24) + normal(0, 8, 1, 1))
    return apply, (fields[None], jnp.array([[0.0, 1, 0], [1, -4, 1], [0, 1, 0]]))


def _by_patches(fields, stencil):
    patches = lax.conv_general_dilated_patches(fields[:, :1], (3, 3), (1, 1), "VALID")
    return jnp.einsum("bkhw,k->bhw", patches, stencil.ravel())


def _by_an_eye(fields, stencil):
    return lax.conv(fields, jnp.eye(8)[:, :, None, None] * stencil, (1, 1), "VALID")


def banded(make):
    """A second derivative as a dense matrix, applied to many fields."""
    fields = jnp.sin(jnp.linspace(0, 3, 96)[:, None] + normal(0, 16))
    return lambda u, step: make(96) / step**2 @ u, (fields, jnp.float32(0.1))


def linear_ode():
    """Rates between 24 compartments, which nearly cancel near the equilibrium."""
    rates = uniform(0, 24, 24)
    rates = rates + rates.T
    return lambda y, a: a @ y, (1 + 0.02 * normal(1, 24), rates - jnp.diag(rates.sum(0)))


def log_mel(by_convolution):
    """A loud tone over quiet noise."""
    frames, length, bins = 40, 400, 201
    angles = 2 * np.pi * np.outer(np.arange(length), np.arange(bins)) / length
    basis = np.hanning(length)[:, None] * np.hstack([np.cos(angles), np.sin(angles)])
    bank = np.maximum(0, 1 - np.abs(np.arange(bins)[:, None] - np.linspace(2, 198, 160)) / 2)
    signal = jnp.sin(0.3 * jnp.arange(frames * length)) + 3e-3 * normal(0, frames * length)

    def spectrogram(signal, basis, bank):
        if by_convolution:
            parts = lax.conv(signal[None, None], basis.T[:, None], (length,), "VALID")[0].T
        else:
            parts = signal.reshape(frames, length) @ basis
        power = parts[:, :bins] ** 2 + parts[:, bins:] ** 2
        return 10 * jnp.log10(jnp.maximum(power @ bank, 1e-10))

    return spectrogram, (signal, jnp.float32(basis), jnp.float32(bank))


def transducer(frames=50, tokens=20, classes=300):
    """The terms of its normaliser are far below float16's range."""

    def loss(acoustic, text):
        a, t = (jnp.exp(z - z.max(1, keepdims=True)) for z in (acoustic, text))
        return jnp.log(a @ t.T + 1e-30).mean()

    return loss, (6 * normal(0, frames, classes), 6 * normal(1, tokens, classes))


def fourier_features(width, scale):
    return lambda x, b: jnp.sin(scale(x) @ b), (uniform(0, 64, width), 10 * normal(1, width, 32))


def rbf(width, count=128, kernel=lambda squares: jnp.exp(-squares / 2)):
    def density(x):
        norms = (x * x).sum(1)
        return kernel(norms[:, None] + norms - 2 * x @ x.T).sum(1)

    return density, (6 + normal(0, count, width) / width**0.5,)


def reference_energies(species):
    def energy(references, atoms):
        return jax.nn.one_hot(atoms, species) @ references - references[atoms] + 1

    return energy, (1000 * normal(0, species, 8), jnp.arange(48) % species)


def kalman(states, tracks=()):
    """The measurements are precise, so the covariance shrinks by cancellation."""
    seen = max(states // 2, 2)
    motion, sensor = orthogonal(0, states, states), normal(1, seen, states) / states**0.5

    def step(belief, measured):
        mean, covariance = belief
        mean = motion @ mean
        covariance = motion @ covariance @ motion.T + 1e-2 * jnp.eye(states)
        factor = jnp.linalg.cholesky(sensor @ covariance @ sensor.T + 1e-2 * jnp.eye(seen))
        gain = jax.scipy.linalg.cho_solve((factor, True), sensor @ covariance).T
        surprise = measured - sensor @ mean
        return (mean + gain @ surprise, covariance - gain @ sensor @ covariance), surprise

    def surprises(measurements):
        return lax.scan(step, (jnp.zeros(states), 10 * jnp.eye(states)), measurements)[1]

    return jax.vmap(surprises) if tracks else surprises, (normal(2, *tracks, 6, seen),)


def _second_differences(xp):
    return lambda n: xp.eye(n, k=1, dtype="float32") + xp.eye(n, k=-1) - 2 * xp.eye(n)


PROGRAMS = {
    "reprojection": reprojection,
    "rotations": rotations,
    "thin gaussians": thin_gaussians,
    "ssim": ssim,
    "laplacian in 1-D": lambda: laplacian(1, 1),
    "laplacian in 2-D": lambda: laplacian(2, 1),
    "laplacian of a velocity in 3-D": lambda: laplacian(3, 3),
    "depthwise laplacian": lambda: laplacian(2, 16, groups=16),
    "block-diagonal laplacian": lambda: laplacian(2, 16),
    "laplacian of patches": lambda: laplacian_of_channels(_by_patches),
    "laplacian times an eye": lambda: laplacian_of_channels(_by_an_eye),
    "banded matrix made of eyes": lambda: banded(_second_differences(jnp)),
    "banded constant": lambda: banded(lambda n: jnp.asarray(_second_differences(np)(n))),
    "linear ode": linear_ode,
    "log-mel by matmul": lambda: log_mel(by_convolution=False),
    "log-mel by convolution": lambda: log_mel(by_convolution=True),
    "fourier features of points": lambda: fourier_features(2, lambda x: 2 * jnp.pi * x),
    "fourier features of vectors": lambda: fourier_features(32, lambda x: 2 * jnp.pi * x),
    "random fourier features": lambda: fourier_features(32, lambda x: x),
    "rbf of points": lambda: rbf(3),
    "rbf of vectors": lambda: rbf(16),
    "exponential kernel": lambda: rbf(16, kernel=lambda s: jnp.exp(-jnp.sqrt(s + 0.5))),
    "few species": lambda: reference_energies(3),
    "many species": lambda: reference_energies(118),
    "kalman 4": lambda: kalman(4),
    "kalman 32": lambda: kalman(32),
    "kalman 16, many tracks": lambda: kalman(16, tracks=(12,)),
}
