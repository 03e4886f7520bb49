"""How a public function joins the contract suite."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True)
class Case:
    """One call, `fn(*floats, **data)`, which returns one float array.

    Attributes:
        name: Starts with the public name that it covers.
        floats: Every float argument, as float64, away from kinks. All get their gradients checked.
            The first is the data; its first axis is split over four devices.
        data: Integer and boolean arrays, such as `labels` and `where`.
        hidden: True on the entries of `floats[0]` that `data["where"]` masks; may broadcast.
        empty: The result when `where` keeps nothing.
        axis_name: `fn` takes `axis_name`. Every array whose first axis is as long as that of
            `floats[0]` is then split with it.
        second_order: Second derivatives work. Otherwise they must raise.
        follows_matmul: The result's dtype and precision are those of `jnp.matmul`.
        any_batch: It exports with a symbolic number of rows.
        all_pairs: Its memory grows with the square of the rows.
        into_domain: Makes any array a valid `floats[0]`.
    """

    name: str
    fn: Callable
    floats: tuple
    data: dict = field(default_factory=dict)
    hidden: np.ndarray | None = None
    empty: float = 0.0
    axis_name: bool = False
    second_order: bool = True
    follows_matmul: bool = False
    any_batch: bool = False
    all_pairs: bool = False
    into_domain: Callable = np.asarray

    def arrays(self, dtype=jnp.float32):
        return tuple(jnp.asarray(each, dtype) for each in self.floats)

    def with_rows(self, rows):
        """The types of `(floats, data)`, with so many rows of data."""

        def resized(each):
            counts_rows = each.shape[:1] == self.floats[0].shape[:1]
            shape = (rows, *each.shape[1:]) if counts_rows else each.shape
            return jax.ShapeDtypeStruct(shape, each.dtype)

        return jax.tree.map(resized, (self.arrays(), jax.tree.map(jnp.asarray, self.data)))

    def enlarged(self, rows):
        """`with_rows`, and the temporary bytes that are of no higher order than the work needs."""
        shapes = self.with_rows(rows)
        entries = sum(each.size for each in jax.tree.leaves(shapes))
        return shapes, 4 * (64 * entries + 32 * rows**2 * self.all_pairs)

    def scalar(self, floats, data, **options):
        """A nonlinear summary of the result, so that no cotangent is 1 or uniform."""
        result = self.fn(*floats, **data, **options)
        weights = np.linspace(0.5, 1.5, result.size).reshape(result.shape).astype(result.dtype)
        return jnp.sum(weights * (result + 0.1 * result**2))
