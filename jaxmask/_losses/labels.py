"""Labels as users have them."""

import jax.numpy as jnp
from jax import Array

from jaxmask._core.checks import ArrayLike


def as_labels(labels: ArrayLike, name: str = "labels") -> Array:
    """Integers of at least 32 bits, so that comparing them with an index cannot wrap."""
    array = jnp.asarray(labels)
    # An empty list has no dtype of its own, and NumPy calls it float.
    if jnp.issubdtype(array.dtype, jnp.inexact) and array.size:
        raise TypeError(
            f"`{name}` must be integers, got {array.dtype}. Pass `{name}.astype(int)`, or "
            f"`{name}.argmax(-1)` if they are one-hot."
        )
    is_wide = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype.itemsize >= 4
    return array if is_wide else array.astype(jnp.int32)
