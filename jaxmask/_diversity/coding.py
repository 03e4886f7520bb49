"""The coding rate: how many nats a set of samples takes to describe to a given precision."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, as_scalar
from jaxmask._core.entry import jitted, mask_from_host
from jaxmask._core.float64 import Doubt, quick_or_careful
from jaxmask._core.precision import nan_unless
from jaxmask._core.sharding import AxisName
from jaxmask._core.slabs import over_slabs
from jaxmask._diversity.gram_sum import (
    GramSum,
    gram_sum_or_array,
    over_devices,
    refuse_with_gram_sum,
    totals,
)
from jaxmask._diversity.samples import as_samples
from jaxmask._ops.gram import gram
from jaxmask._ops.logdet import Factored, determinant, factor_or_doubt
from jaxmask._ops.logdet.xla import from_root


@jitted("sample_axis", "axis_name", x=gram_sum_or_array, where=mask_from_host)
def coding_rate(
    x: ArrayLike | GramSum,
    *,
    eps: ArrayLike = 0.5,
    sample_axis: int | None = None,
    where: ArrayLike | None = None,
    axis_name: AxisName = None,
) -> Array:
    """`logdet(I + d / (n * eps**2) * X.T @ X) / 2`, for `n` kept samples of `d` features.

    Args:
        x: One sample per index of `sample_axis`. Its other axes are flattened into features.
            Or a `GramSum`; with `normalize=True`, that gives the rate of the unit rows.
        eps: The error allowed in describing a sample. It must be positive.
        sample_axis: The axis that counts the samples. For a vector or a matrix it is 0 by default.
        where: True for the samples to keep.
        axis_name: A mapped axis over which the samples are spread. The devices exchange only
            `d × d` matrices.

    Examples:
        >>> print(f"{jm.coding_rate(jnp.eye(2), eps=1.0):.4f}")
        0.6931

    Reference:
        Yu et al., "Learning Diverse and Discriminative Representations via the Principle of
        Maximal Coding Rate Reduction", 2020.
    """
    if isinstance(x, GramSum):
        refuse_with_gram_sum(sample_axis=sample_axis, where=where)
    elif axis_name is not None:
        x = GramSum.of(x, normalize=False, sample_axis=sample_axis, where=where)
    if isinstance(x, GramSum):
        eps = as_scalar("eps", eps, x.count.dtype)
        if not x.products.size:
            return jnp.zeros_like(eps)
        return quick_or_careful(
            None, _of_corpus, (over_devices(x, axis_name), nan_unless(eps > 0, eps))
        )
    x, kept = as_samples(x, sample_axis, where)
    eps = as_scalar("eps", eps, x.dtype)
    if not x.size:
        return jnp.zeros((), x.dtype)
    count = len(x)
    if kept is not None:
        x, count = jnp.where(kept[:, None], x, 0), jnp.maximum(kept.astype(x.dtype).sum(), 1)
    scale = (x.shape[1] / count) ** 0.5 / nan_unless(eps > 0, eps)
    # The two Gram matrices have the same nonzero eigenvalues, so the smaller one will do.
    tall = x if len(x) >= x.shape[1] else x.T
    return quick_or_careful(_quick, _careful, _Scaled(tall, scale), narrow=True)


def _of_corpus(problem: tuple[GramSum, Array]) -> Array:
    (products, count), eps = totals(problem[0]), problem[1]
    products *= len(products) / (jnp.maximum(count, 1) * eps * eps)
    identity = jnp.eye(len(products), dtype=products.dtype)
    # The samples are gone, so there is no other way if their products round the identity away.
    factored, is_lost = factor_or_doubt(
        identity + products, float(jnp.finfo(eps.dtype).eps) ** 0.75
    )
    return nan_unless(~is_lost, _rate(products, factored))


class _Scaled(NamedTuple):
    """`a = x * scale`, whose rate is `logdet(I + a.T @ a) / 2`."""

    x: Float[Array, "long short"]
    scale: Array

    def gram_and_identity(self) -> tuple[Array, Array]:
        scales = jnp.broadcast_to(self.scale, len(self.x))
        return gram(self.x, scales, normalise=False), jnp.eye(self.x.shape[1], dtype=scales.dtype)


def _quick(a: _Scaled) -> tuple[Array, Doubt]:
    products, identity = a.gram_and_identity()
    factored, doubtful = factor_or_doubt(identity + products)
    return _rate(products, factored), Doubt(doubtful, doubtful)


def _careful(a: _Scaled) -> Array:
    """The Gram matrix of large, collapsed samples rounds the identity away; QR does not."""
    products, identity = a.gram_and_identity()
    x, scale = lax.stop_gradient(a)

    def triangle(*blocks: Array) -> Array:
        return jnp.linalg.qr(jnp.concatenate(blocks), "r")

    def of_slab(fresh: Array, rows: Array) -> tuple[Array, None]:
        return triangle(jnp.where(fresh[:, None], rows.astype(scale.dtype) * scale, 0)), None

    # In slabs, because QR copies its input twice.
    upper, _ = over_slabs(of_slab, max(len(x) // 16, 8 * x.shape[1]), x, add=triangle)
    upper = triangle(upper, identity)
    root = lax.linalg.triangular_solve(upper, identity, left_side=True)
    return _rate(products, Factored.regular(*from_root(root)))


def _rate(products: Array, factored: Factored) -> Array:
    # Tiny samples are rounded away by the identity. For each eigenvalue s of `products`,
    # (s + s / (1 + s)) / 2 is log(1 + s) to within s³ / 6.
    constant = lax.stop_gradient(products)
    series = (jnp.trace(constant) + jnp.sum(constant * factored.inverse)) / 2
    is_small = jnp.sum(constant * constant) < jnp.finfo(products.dtype).eps ** (2 / 3)
    factored = factored._replace(log_det=jnp.where(is_small, series, factored.log_det))
    # The identity is a constant, so the derivatives in the matrix are those in `products`.
    return determinant(True, products, factored, jnp.zeros_like(series))[0] / 2
