"""Which pairs of a labelled batch count, as masks that XLA computes where it reads them."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Integer


class Pairs(NamedTuple):
    """A matrix of pairs: a row for each anchor on this device, a column for each sample on any."""

    labels: Integer[Array, " samples"]
    kept: Bool[Array, " samples"]
    anchors: Integer[Array, " anchors"]

    def valid(self) -> Bool[Array, "anchors samples"]:
        distinct = self.anchors[:, None] != lax.iota(jnp.int32, len(self.labels))[None]
        return self.kept[self.anchors, None] & self.kept[None] & distinct

    def positive(self) -> Bool[Array, "anchors samples"]:
        return self.valid() & self._same_label()

    def negative(self) -> Bool[Array, "anchors samples"]:
        return self.valid() & ~self._same_label()

    def _same_label(self) -> Array:
        return self.labels[self.anchors, None] == self.labels[None]
