"""The d × d summary of a corpus from which its Vendi score and its coding rate follow."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float

from jaxmask._core.checks import ArrayLike, in_widest_dtype
from jaxmask._core.entry import from_host, jitted, mask_from_host
from jaxmask._core.float64 import in_float64
from jaxmask._core.precision import power_of_two_below, safe_sqrt, unfolded
from jaxmask._core.sharding import AxisName, psum
from jaxmask._diversity.samples import as_samples, per_sample
from jaxmask._ops.gram import gram


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GramSum:
    """`X.T @ X` and the number of rows, summed over batches with `+` or `sum`.

    `vendi_score` and `coding_rate` take it in place of the samples. Each number is held as the sum
    of two floats, so the total does not drift, however many batches there are. It is a pytree, and
    can be the carry of a `scan` or go into a checkpoint.

    Attributes:
        products: The matrix, rounded to its dtype.
        count: The number of samples, as a float.
        remainders: What rounding those two has left out.
        normalize: Whether the rows were scaled to unit length.

    Examples:
        >>> batches = [[[1, 0], [2, 0]], [[0, 1], [0, 3]]]
        >>> corpus = sum(jm.GramSum.of(batch, normalize=True) for batch in batches)
        >>> print(corpus.count, f"{jm.vendi_score(corpus):.3f}")
        4.0 2.000
    """

    products: Float[Array, "d d"]
    count: Array
    remainders: tuple[Float[Array, "d d"], Array]
    normalize: bool = field(metadata={"static": True})

    @staticmethod
    def of(
        x: ArrayLike,
        *,
        normalize: bool,
        sample_axis: int | None = None,
        where: ArrayLike | None = None,
    ) -> GramSum:
        """The sum for one batch. An empty batch gives zeros, with which to start a `scan`.

        Args:
            x: One sample per index of `sample_axis`. Its other axes are flattened into features.
            normalize: Whether to scale each sample to unit length. `vendi_score` needs that.
            sample_axis: The axis that counts the samples. For a matrix it is 0 by default.
            where: True for the samples to keep.
        """
        return _of(x, normalize, sample_axis, where)

    def __add__(self, other: GramSum) -> GramSum:
        if not isinstance(other, GramSum):
            return NotImplemented
        return _add(self, other)

    def __radd__(self, other: Literal[0]) -> GramSum:
        return self if isinstance(other, int) and other == 0 else NotImplemented


def gram_sum_or_array(name: str, value: Any) -> Any:
    return value if isinstance(value, GramSum) else from_host(name, value)


def refuse_with_gram_sum(**arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"`{name}` applies to samples, and `x` is a `GramSum`. Omit it here.")


def totals(total: GramSum) -> tuple[Float[Array, "d d"], Array]:
    """The matrix and the count. Widen the sum first, or the remainders are lost."""
    return total.products + total.remainders[0], total.count + total.remainders[1]


def weighted_gram_sum(x: Float[Array, "n d"], weights: Array, *, normalize: bool) -> GramSum:
    """The sum is taken in float64: it cannot be redone later, if float32 turns out too coarse."""
    info = jnp.finfo(x.dtype)

    def summed(batch: tuple[Array, Array]) -> GramSum:
        x, weights = batch
        exact = (
            gram(x, safe_sqrt(weights), normalise=normalize),
            (weights != 0).sum(dtype=weights.dtype),
        )
        rounded = [lax.reduce_precision(each, info.nexp, info.nmant) for each in exact]
        remainders = lax.stop_gradient((exact[0] - rounded[0], exact[1] - rounded[1]))
        return GramSum(rounded[0], rounded[1], remainders, normalize)

    zeros = jnp.zeros((x.shape[1],) * 2, x.dtype), jnp.zeros((), x.dtype)
    like = GramSum(*zeros, zeros, normalize)
    return in_float64(summed, (x, weights), like, narrow=True) if x.size else like


def over_devices(total: GramSum, axis_name: AxisName) -> GramSum:
    """`psum` without its rounding: the leading digits are put on one grid, and add exactly."""
    if axis_name is None:
        return total
    squares, count = psum(lax.stop_gradient((jnp.diagonal(total.products), total.count)), axis_name)
    bounds = jnp.sqrt(squares)[:, None] * jnp.sqrt(squares)[None, :], count

    def split(value: Array, remainder: Array, bound: Array) -> tuple[Array, Array]:
        step = power_of_two_below(bound) * (4 * jnp.finfo(value.dtype).eps)
        rest = lax.stop_gradient(value - jnp.round(value / step) * step)
        return value - rest, rest + remainder

    parts = psum(list(map(split, _leading(total), total.remainders, bounds)), axis_name)
    return _from_pairs([_two_sum(*each) for each in parts], total.normalize)


@jitted("normalize", "sample_axis", where=mask_from_host)
def _of(x: ArrayLike, normalize: bool, sample_axis: int | None, where: ArrayLike | None) -> GramSum:
    if not isinstance(normalize, bool):
        raise TypeError(f"`normalize` must be True or False, got {normalize!r}.")
    x, kept = as_samples(x, sample_axis, where)
    return weighted_gram_sum(x, per_sample("weights", None, x, kept), normalize=normalize)


@jitted(a=gram_sum_or_array, b=gram_sum_or_array)
def _add(a: GramSum, b: GramSum) -> GramSum:
    if (a.normalize, a.products.shape) != (b.normalize, b.products.shape):
        raise ValueError(
            f"Cannot add a `GramSum` of shape {a.products.shape} with `normalize={a.normalize}` to "
            f"one of shape {b.products.shape} with `normalize={b.normalize}`. Make both alike."
        )

    def add(*parts: Array) -> tuple[Array, Array]:
        first, second, *remainders = in_widest_dtype(*parts)
        total, error = _two_sum(first, second)
        return _two_sum(total, error + (remainders[0] + remainders[1]))

    pairs = map(add, _leading(a), _leading(b), a.remainders, b.remainders)
    return _from_pairs(list(pairs), a.normalize)


def _leading(total: GramSum) -> tuple[Array, Array]:
    return total.products, total.count


def _from_pairs(pairs: list[tuple[Array, Array]], normalize: bool) -> GramSum:
    (products, of_products), (count, of_count) = pairs
    return GramSum(products, count, (of_products, of_count), normalize)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Knuth's: the rounded sum, and exactly what it lacks."""
    a, b = unfolded((a, b))
    total = a + b
    of_b = total - a
    return total, lax.stop_gradient((a - (total - of_b)) + (b - of_b))
