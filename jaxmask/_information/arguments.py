"""The arguments that the whole family shares: a source, matrices with a row per symbol, a base."""

import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike, as_float, as_scalar, in_widest_dtype
from jaxmask._core.precision import nan_unless

# Probabilities that were rounded to bfloat16, or to two decimals, still sum to 1 within this.
_SUM_TOLERANCE = 0.015


def source_and_matrices(source: ArrayLike, **matrices: ArrayLike) -> list[Array]:
    """A source of shape (n,) and matrices of one shape (n, m), in one working dtype."""
    arrays = {name: as_float(name, each) for name, each in ({"source": source} | matrices).items()}
    source, first = arrays["source"], next(iter(matrices))
    if source.ndim != 1 or not source.size:
        raise ValueError(
            f"`source` must be a vector with one probability per symbol, got shape {source.shape}. "
            "Use `jax.vmap` for several sources."
        )
    for name in matrices:
        shape = arrays[name].shape
        if len(shape) != 2 or shape[0] != source.size or not shape[1]:
            raise ValueError(
                f"`{name}` must have shape ({source.size}, m), with a row per source symbol and a "
                f"column per output symbol; got {shape}. Use `jax.vmap` for several."
            )
        if shape != arrays[first].shape:
            raise ValueError(
                f"`{name}` has shape {shape}, but `{first}` has {arrays[first].shape}. "
                "Both need a column per output symbol."
            )
    return in_widest_dtype(*arrays.values())


def as_distribution(probabilities: Array) -> tuple[Array, Array]:
    """The last axis divided by its sum, and whether it held probabilities that about sum to 1."""
    total, valid = total_probability(probabilities)
    return probabilities * (1 / total)[..., None], valid


def total_probability(probabilities: Array) -> tuple[Array, Array]:
    """The sum of the last axis, or 1 if it is no distribution, and whether it is one."""
    total = probabilities.sum(-1)
    valid = (probabilities.min(-1) >= 0) & (jnp.abs(total - 1) <= _SUM_TOLERANCE)
    return jnp.where(valid, total, 1), valid


def as_source_and_totals(source: Array, channel: Array) -> tuple[Array, Array, Array]:
    """The source normalised, the sum of each row of the channel, and whether both are valid.

    The row of a symbol that never occurs need not be a distribution.
    """
    source, valid = as_distribution(source)
    totals, valid_rows = total_probability(channel)
    return source, totals, valid & (valid_rows | (source == 0)).all()


def units_per_nat(base: ArrayLike, like: Array) -> Array:
    base = as_scalar("base", base, like.dtype)
    return nan_unless(base > 1, 1 / jnp.log(base))
