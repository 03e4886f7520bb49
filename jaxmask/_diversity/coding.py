"""The coding rate: how many nats a set of samples takes to describe to a given precision."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from jaxmask._core.branching import only_if
from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted
from jaxmask._core.precision import matmul, nan_unless
from jaxmask._diversity.cholesky import invert
from jaxmask._diversity.samples import as_samples

# Rounding the Gram matrix may cost this many roundings per direction before QR takes over.
_AMPLIFICATION = 64


@jitted("sample_axis")
def coding_rate(
    x: ArrayLike,
    *,
    eps: ArrayLike = 0.5,
    sample_axis: int | None = None,
    where: ArrayLike | None = None,
) -> Array:
    """`logdet(I + d / (n * eps**2) * X.T @ X) / 2`, for `n` kept samples of `d` features.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
        eps: The error allowed in describing a sample. It must be positive.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        where: True for the samples to keep.

    Examples:
        >>> print(f"{jm.coding_rate(jnp.eye(2), eps=1.0):.4f}")
        0.6931

    Reference:
        Yu et al., "Learning Diverse and Discriminative Representations via the Principle of
        Maximal Coding Rate Reduction", 2020.
    """
    x, kept = as_samples(x, sample_axis, where)
    eps = as_scalar("eps", eps, x.dtype)
    if not x.size:
        return jnp.zeros((), x.dtype)
    count = len(x)
    if kept is not None:
        x, count = jnp.where(kept[:, None], x, 0), jnp.maximum(kept.astype(x.dtype).sum(), 1)
    a = x * ((x.shape[1] / count) ** 0.5 / nan_unless(eps > 0, eps))
    # The two Gram matrices have the same nonzero eigenvalues, so the smaller one will do.
    return rate(a if len(a) >= a.shape[1] else a.T)


@jax.custom_vjp
def rate(a: Float[Array, "long short"]) -> Array:
    """`logdet(I + a.T @ a) / 2`, whose gradient the factorisation gives for one more matmul."""
    return _rate_and_slope(a)[0]


def _backward(slope: Array, cotangent: Array) -> tuple[Array]:
    return (cotangent * slope,)


rate.defvjp(lambda a: _rate_and_slope(a)[:2], _backward)


@jax.custom_jvp
def _rate_and_slope(a: Array) -> tuple[Array, Array, Array]:
    """The rate, its gradient `a @ inverse`, and that inverse of `I + a.T @ a`."""
    identity = jnp.eye(a.shape[1], dtype=a.dtype)
    gram = matmul(a.T, a)
    log_det, inverse = invert(identity + gram)

    def by_qr() -> tuple[Array, Array, Array]:
        """The Gram matrix of large, collapsed samples rounds the identity away; QR does not."""
        q, r = jnp.linalg.qr(jnp.concatenate([a, identity]))
        upper, root = q[: len(a)], q[len(a) :]
        return jnp.log(jnp.abs(jnp.diagonal(r))).sum(), matmul(upper, root.T), matmul(root, root.T)

    swamped = ~(jnp.mean((1 + jnp.diagonal(gram)) * jnp.diagonal(inverse)) < _AMPLIFICATION)
    value, slope, inverse = only_if(
        swamped, by_qr, lambda: (log_det / 2, matmul(a, inverse), inverse)
    )

    # Tiny samples are rounded away by the identity instead. For each eigenvalue s of `gram`,
    # (s + s / (1 + s)) / 2 is log(1 + s) to within s³ / 6.
    small_rate = (jnp.trace(gram) + jnp.sum(gram * inverse)) / 4
    small = jnp.sum(gram * gram) < jnp.finfo(a.dtype).eps ** (2 / 3)
    return jnp.where(small, small_rate, value), slope, inverse


@_rate_and_slope.defjvp
def _second_derivative(primals: Any, tangents: Any) -> Any:
    """The closed form, so that no derivative runs through a factorisation that failed."""
    (a,), (of_a,) = primals, tangents
    value, slope, inverse = _rate_and_slope(a)
    half = matmul(matmul(slope.T, of_a), inverse)
    of_inverse = -(half + half.T)
    of_slope = matmul(of_a, inverse) + matmul(a, of_inverse)
    return (value, slope, inverse), (jnp.sum(slope * of_a), of_slope, of_inverse)
