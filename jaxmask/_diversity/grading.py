"""Fitting qualities of any range into one matrix, even if the best samples are copies.

Greedy pivoting turns the samples into orthogonal directions, each with the length that its pivot
adds. A direction far above the level is in every draw, whichever sample brings it. So shortening it
to a ceiling, in all the samples alike, changes the normaliser by a factor and no probability.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import Float, Int

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import vary_alike
from jaxmask._diversity.conditioning import Span

# The `turns` of a sample of which something is left.
_ALL = 2**30


class Space(NamedTuple):
    """Where the samples lie: among their features, or else by their rows of the kernel matrix.

    Attributes:
        vectors: Those of some samples.
        along: From the directions, a sample and its vector, to its coordinates.
        of_all: From one direction, to every sample's coordinate.
        rank: The most directions that there can be.
    """

    vectors: Callable[[Array], Array]
    along: Callable[[Array, Array, Array], Array]
    of_all: Callable[[Array], Array]
    rank: Array | int


class Grading(NamedTuple):
    """The directions to shorten. It is a constant to the gradient.

    Attributes:
        excess: By how much each pivot's log length is lowered; 0 for those that stay.
        turns: Along how many of the directions each sample lies. Beyond them it has only rounding
            errors, which its quality would magnify.
    """

    level: Array
    pivots: Int[Array, " r"]
    excess: Float[Array, " r"]
    turns: Int[Array, " n"]

    @classmethod
    def flat(cls, level: Array, count: int, samples: int) -> "Grading":
        turns = jnp.full(samples, _ALL, jnp.int32)
        return cls(level, jnp.zeros(count, jnp.int32), jnp.zeros(count, level.dtype), turns)

    @classmethod
    def of(
        cls,
        space: Space,
        logs: Float[Array, " n"],
        squares: Float[Array, " n"],
        noise: Array | float,
        ceiling: float,
        count: int,
        is_fixed: bool,
    ) -> "Grading":
        """For draws of `count` samples, or of up to so many, with these log qualities."""

        def lengths(left: Array) -> Array:
            return logs + jnp.log(left) / 2

        def goes_on(state: _Search) -> Array:
            least = -jnp.inf if is_fixed else ceiling
            has_room = state.made < jnp.minimum(count, space.rank)
            return has_room & (lengths(state.left).max() > least)

        def step(state: _Search) -> _Search:
            made, directions, left, (level, pivots, longest, turns) = state
            each = lengths(left)
            pivot = each.argmax().astype(jnp.int32)
            vector = space.vectors(pivot[None])[0]
            vector -= matmul(space.along(directions, pivot, vector), directions)
            direction = vector * lax.rsqrt(left[pivot])
            left -= jnp.square(space.of_all(direction))
            is_spent = (left <= noise) | (made + 1 == space.rank)
            is_spent |= lax.iota(jnp.int32, len(left)) == pivot
            if is_fixed:  # the last eigenvalue lies between this square and the sum of them all
                level = each[pivot] + jnp.log(jnp.exp(2 * (each - each[pivot])).sum()) / 4
            turns = jnp.where(is_spent, jnp.minimum(turns, made + 1), turns)
            found = cls(level, pivots.at[made].set(pivot), longest.at[made].set(each[pivot]), turns)
            directions = directions.at[made].set(direction)
            return _Search(made + 1, directions, jnp.where(is_spent, 0, left), found)

        flat = cls.flat(jnp.zeros((), logs.dtype), count, len(logs))
        directions = jnp.zeros_like(space.vectors(flat.pivots))
        start = _Search(
            jnp.int32(0), directions, squares, flat._replace(excess=flat.excess - jnp.inf)
        )
        end = lax.while_loop(goes_on, step, vary_alike(start, (logs, squares))[0]).found
        excess = jnp.maximum(end.excess - end.level - ceiling, 0)
        is_cut = (lengths(squares) > end.level + ceiling) & (
            end.turns <= (excess > 0).sum(dtype=jnp.int32)
        )
        return end._replace(excess=excess, turns=jnp.where(is_cut, end.turns, _ALL))

    def span(self, among_pivots: Array, with_others: Array) -> Span:
        return Span.of(among_pivots, with_others, self.excess > 0)

    def scales(self, logs: Array, turns: Array) -> tuple[Float[Array, "n r"], Float[Array, "n 1"]]:
        """Some samples' factors along each direction, and outside them all."""
        logs, turns, excess = logs[:, None] - self.level, turns[:, None], self.excess[None, :]
        is_along = (lax.iota(jnp.int32, len(self.excess))[None, :] < turns) & (excess > 0)
        along = jnp.exp(jnp.where(is_along, logs - excess, -jnp.inf))
        return along, jnp.exp(jnp.where(turns == _ALL, logs, -jnp.inf))

    def matrix(self, similarity: Float[Array, "n n"], logs: Array) -> Float[Array, "n n"]:
        rows = similarity[self.pivots]
        span, (along, outside) = (
            self.span(rows[:, self.pivots], rows),
            self.scales(logs, self.turns),
        )
        inside = span.products.T * along
        return matmul(inside, inside.T) + outside * span.removed_from(similarity) * outside.T

    def features(self, span: Span, rows: Float[Array, "m d"], logs: Array, turns: Array) -> Array:
        coordinates, (along, outside) = matmul(rows, span.products.T), self.scales(logs, turns)
        return outside * rows + matmul(coordinates * (along - outside), span.products)


class _Search(NamedTuple):
    """Meanwhile, `found.excess` has the pivots' whole log lengths."""

    made: Int[Array, ""]
    directions: Float[Array, "r m"]
    left: Float[Array, " n"]
    found: Grading
