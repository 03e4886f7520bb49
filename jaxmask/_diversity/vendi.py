"""The Vendi score: the effective number of distinct samples."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.first_order import first_order_only
from jaxmask._core.precision import matmul, nan_unless, safe_divide, safe_sqrt
from jaxmask._core.sharding import vary_alike
from jaxmask._diversity.gram import direction_gram
from jaxmask._diversity.kernels import CosineKernel, DistanceKernel, Kernel, with_device_leaves
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._diversity.sources import KernelLike, as_kernel_matrix, resolve

# Entries are taken to be off by this many roundings, and by more if they are long sums.
_NOISE = 4
_LONGEST_SUM = 2048


def vendi_score(
    x: ArrayLike,
    *,
    kernel: KernelLike = CosineKernel(),
    order: ArrayLike = 1.0,
    sample_axis: int | None = None,
    weights: ArrayLike | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """The exponential of the Rényi entropy of the eigenvalues of `K / n`.

    It is 1 for copies of one sample, `n` for unrelated samples, and 0 for the empty set. The
    gradient is finite at repeated and zero eigenvalues. There is no second derivative.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        kernel: A built-in kernel, a function `(x, y) -> matrix`, or `"precomputed"` if `x` is the
            matrix itself. If its diagonal is not 1, the trace takes the place of `n`.
        order: From 0, which counts the rank, to infinity, which sees only the commonest kind.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        weights: How common each sample is. They need not sum to 1.
        where: True for the samples to keep.

    Examples:
        >>> print(f"{jm.vendi_score([[1, 0], [2, 0], [0, 1], [0, 3]]):.3f}")
        2.000

    Reference:
        Friedman and Dieng, "The Vendi Score", 2023; Pasarkar and Dieng, 2024, for other orders.
    """
    return _vendi(*resolve(x, kernel, sample_axis, where), order, weights, where)


@jitted("sample_axis", kernel=with_device_leaves)
def _vendi(
    x: ArrayLike,
    kernel: Kernel | None,
    sample_axis: int | None,
    order: ArrayLike,
    weights: ArrayLike | None,
    where: ArrayLike | None,
) -> Array:
    if kernel is None:
        x, kept, slack = as_kernel_matrix(x, sample_axis, where)
    else:
        (x, kept), slack = as_samples(x, sample_axis, where), None
    order = as_scalar("order", order, x.dtype)
    weights = per_sample("weights", weights, x, kept)
    if not x.size:
        return jnp.zeros((), x.dtype)
    weights = safe_divide(nan_unless(weights >= 0, weights), lax.stop_gradient(weights.max()))
    root = safe_sqrt(weights)[:, None]
    if isinstance(kernel, CosineKernel) and len(x) > x.shape[1]:
        # The smaller of the two Gram matrices has the same nonzero eigenvalues.
        matrix = direction_gram(*vary_alike(x, root))
    else:
        matrix = root * (x if kernel is None else kernel.matrix(x, None)) * root.T
    values = _eigenvalues(matrix)
    # Independent errors in a matrix's entries move its eigenvalues by sqrt(size) times as much.
    terms = min(max(x.shape), _LONGEST_SUM) if isinstance(kernel, CosineKernel) else 1
    roundings = max(_NOISE, terms**0.5)
    noise = roundings * len(matrix) ** 0.5 * jnp.finfo(x.dtype).eps * jnp.diagonal(matrix).max()
    valid = order >= 0
    if slack is not None:
        valid &= values.min() >= -slack * values.max()
    if isinstance(kernel, DistanceKernel):
        valid &= jnp.isfinite(x).all()
    return nan_unless(valid, _effective_number(values, noise, order))


@jax.custom_vjp
def _eigenvalues(matrix: Float[Array, "n n"]) -> Float[Array, " n"]:
    """Autodiff would go through the eigenvectors, whose derivative is infinite at a repeat."""
    return _eigenvalues_forward(matrix)[0]


def _eigenvalues_forward(matrix: Array) -> tuple[Array, Array]:
    return first_order_only("vendi_score", _eigenpairs)(matrix)


def _eigenvalues_backward(vectors: Array, cotangent: Array) -> tuple[Array]:
    return (matmul(vectors * cotangent[None, :], vectors.T),)


_eigenvalues.defvjp(_eigenvalues_forward, _eigenvalues_backward)


def _eigenpairs(matrix: Array) -> tuple[Array, Array]:
    """The solver's values err beside the largest; Rayleigh quotients only beside the entries."""
    vectors, _ = lax.linalg.eigh(matrix, symmetrize_input=False)
    return jnp.sum(vectors * matmul(matrix, vectors), 0), vectors


def _effective_number(values: Array, noise: Array, order: Array) -> Array:
    """`exp` of the Rényi entropy of the eigenvalues that stand above the noise."""
    eps = jnp.finfo(values.dtype).eps
    real = ~(values <= noise)
    values = safe_divide(values, lax.stop_gradient(values.max()))
    # A zero eigenvalue that grew would still take its share from the others.
    total = jnp.where(real, values, values - lax.stop_gradient(values)).sum()
    share = jnp.where(real, safe_divide(values, total), 0)
    log_share = jnp.log(jnp.where(real, share, 1))

    # At order 1 the formula is 0 / 0. Nearby, it is a series in the cumulants of `log_share`.
    near_one, infinite = jnp.abs(order - 1) < eps**0.2 / 2, jnp.isposinf(order)
    step = jnp.where(near_one, order - 1, 0)
    mean = jnp.sum(share * log_share)
    m2, m3, m4 = (jnp.sum(share * (log_share - mean) ** power) for power in (2, 3, 4))
    series = -(mean + step * (m2 / 2 + step * (m3 / 6 + step * (m4 - 3 * m2**2) / 24)))

    order = jnp.where(near_one | infinite, 2, order)
    largest = log_share[values.argmax()]
    powers = jnp.where(real, jnp.exp(order * jnp.where(real, log_share - largest, 0)), 0)
    formula = (order * largest + jnp.log(jnp.where(real.any(), powers.sum(), 1))) / (1 - order)
    entropy = jnp.where(near_one, series, jnp.where(infinite, -largest, formula))
    return jnp.where(real.any(), jnp.exp(entropy), 0)
