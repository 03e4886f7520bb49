"""Which pairs of a labelled batch count, as masks that XLA computes where it reads them."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Bool, Integer


class Anchors(NamedTuple):
    """The rows of a matrix of pairs.

    Attributes:
        columns: Where each anchor stands among the references, or -1 if they are other samples.
        class_start: Where the anchor's class starts in `Pairs.members`.
        positives: How many positives the anchor has.
    """

    labels: Integer[Array, " anchors"]
    kept: Bool[Array, " anchors"]
    columns: Integer[Array, " anchors"]
    class_start: Integer[Array, " anchors"] | None = None
    positives: Integer[Array, " anchors"] | None = None


class Pairs(NamedTuple):
    """A matrix of pairs: a row for each of some anchors, and a column for every reference.

    Attributes:
        members: The kept references' columns in order of label. Only triplets need these, and
            the anchors' last two fields.
    """

    anchors: Anchors
    labels: Integer[Array, " references"]
    kept: Bool[Array, " references"]
    members: Integer[Array, " references"] | None = None

    def valid(self) -> Bool[Array, "anchors references"]:
        distinct = self.anchors.columns[:, None] != lax.iota(jnp.int32, len(self.labels))[None]
        return self.both_kept() & distinct

    def positive(self) -> Bool[Array, "anchors references"]:
        return self.valid() & (self.anchors.labels[:, None] == self.labels[None])

    def negative(self) -> Bool[Array, "anchors references"]:
        return self.both_kept() & (self.anchors.labels[:, None] != self.labels[None])

    def both_kept(self) -> Bool[Array, "anchors references"]:
        return self.anchors.kept[:, None] & self.kept[None]
