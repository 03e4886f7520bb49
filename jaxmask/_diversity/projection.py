"""Drawing from the DPP whose kernel projects on some of a matrix's orthonormal columns.

The chain rule picks each sample in proportion to what the earlier picks leave of its row. That is
at most the row's squared length, so picks are proposed by their length and accepted by their share
that is left (Barthelmé, Tremblay and Amblard, 2023). A draw of k then looks at about k log k rows,
however many there are.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from jaxmask._core.precision import matmul
from jaxmask._core.sharding import vary_alike

# The children of a node in the tree of sums.
_FAN = 32
# A share of so few roundings is what a copy of a pick leaves.
_NOISE = 32
# The most proposals that a draw holds at once.
_LARGEST_POOL = 512
# After this many times the proposals that a draw should need, the columns are at fault.
_PATIENCE = 64


class Columns(NamedTuple):
    """Orthonormal columns, and a tree of the sums of their squares.

    One running sum over a million rows would round away the small terms, and one uniform number
    has too few bits to choose among them. A tree takes a number for each level.
    """

    vectors: Float[Array, "n r"]
    levels: list[Float[Array, "nodes r"]]

    @classmethod
    def of(cls, vectors: Array) -> "Columns":
        def sums(weights: Array, power: int) -> Array:
            whole = len(weights) - len(weights) % _FAN
            blocks = weights[:whole].reshape(-1, _FAN, weights.shape[1])
            rest = (weights[whole:] ** power).sum(0, keepdims=True)
            return jnp.concatenate([(blocks**power).sum(1), rest][: 1 + (whole < len(weights))])

        levels: list[Array] = []
        while len(below := levels[0] if levels else vectors) > _FAN:
            levels.insert(0, sums(below, 1 if levels else 2))
        return cls(vectors, levels)

    def propose(self, columns: Int[Array, " m"], uniforms: Float[Array, "depth m"]) -> Array:
        """For each of `columns`, a row in proportion to its squared entry."""
        node, children = jnp.zeros_like(columns), lax.iota(columns.dtype, _FAN)[None, :]
        running = jnp.triu(jnp.ones((_FAN, _FAN), uniforms.dtype))
        for level, share in zip([*self.levels, self.vectors], uniforms, strict=True):
            rows = _FAN * node[:, None] + children
            weights = jnp.where(
                rows < len(level), level.at[rows, columns[:, None]].get(mode="clip"), 0
            )
            totals = matmul(weights**2 if level is self.vectors else weights, running)
            passed = totals < (1 - share[:, None]) * totals[:, -1:]
            node = _FAN * node + passed.sum(1, dtype=node.dtype)
        return jnp.minimum(node, len(self.vectors) - 1)


class _Draw(NamedTuple):
    """The picks so far, and an orthonormal basis of their rows."""

    made: Int[Array, ""]
    picks: Int[Array, " k"]
    basis: Float[Array, "k k"]


def uniform(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """The same numbers in any dtype, so that a key gives the same draws."""
    return jax.random.uniform(key, shape, jnp.float32).astype(dtype)


def pool_size(capacity: int) -> int:
    """Enough proposals for nineteen draws in twenty."""
    return min(math.ceil(capacity * (math.log(capacity) + 3)), _LARGEST_POOL)


def draw(key: Array, columns: Columns, chosen: Int[Array, " k"], size: Array) -> Int[Array, " k"]:
    """`size` rows and then -1, for the first `size` of the `chosen` columns."""
    capacity, dtype = len(chosen), columns.vectors.dtype
    pool, in_use = pool_size(capacity), lax.iota(size.dtype, capacity) < size
    rounds = _PATIENCE * math.ceil(capacity * (math.log(capacity) + 3) / pool)

    def one_round(state: tuple[_Draw, Array]) -> tuple[_Draw, Array]:
        so_far, attempt = state
        shape = len(columns.levels) + 3, pool
        which, test, *path = uniform(jax.random.fold_in(key, attempt), shape, dtype)
        which = jnp.minimum((which * size.astype(dtype)).astype(size.dtype), size - 1)
        proposals = columns.propose(chosen[which], jnp.stack(path))
        rows = jnp.where(in_use[:, None], columns.vectors[proposals[None, :], chosen[:, None]], 0)
        bar = jnp.maximum(test, _NOISE * jnp.finfo(dtype).eps) * (rows * rows).sum(0)
        return _accept(so_far, size, proposals, rows, bar), attempt + 1

    start = _Draw(0 * size, jnp.full(capacity, -1, jnp.int32), jnp.zeros((capacity,) * 2, dtype))
    start, _ = vary_alike((start, 0 * size), (key, columns, chosen, size))
    end, _ = lax.while_loop(lambda s: (s[0].made < size) & (s[1] < rounds), one_round, start)
    return jnp.where(end.made == size, end.picks, -1)


def _accept(
    start: _Draw, size: Array, proposals: Array, rows: Float[Array, "k pool"], bar: Array
) -> _Draw:
    """Take in turn each proposal of which more than its `bar` is left.

    What is left only falls, so a proposal that was refused stays refused.
    """

    def outside(basis: Array, rows: Array) -> Array:
        return rows - matmul(basis.T, matmul(basis, rows))

    def goes_on(state: tuple[_Draw, Array]) -> Array:
        return (state[0].made < size) & (state[1] > bar).any()

    def pick(state: tuple[_Draw, Array]) -> tuple[_Draw, Array]:
        (made, picks, basis), left = state
        first = jnp.argmax(left > bar)
        direction = outside(basis, residuals[:, first])
        direction *= lax.rsqrt(jnp.sum(direction * direction))
        left -= jnp.square(matmul(direction, residuals))
        slot = lax.iota(made.dtype, len(picks)) == made
        picks = jnp.where(slot, proposals[first], picks)
        basis = jnp.where(slot[:, None], direction[None, :], basis)
        return _Draw(made + 1, picks, basis), jnp.where(proposals == proposals[first], 0, left)

    residuals = outside(start.basis, rows)
    is_new = (proposals[None, :] != start.picks[:, None]).all(0)
    left = jnp.where(is_new, (residuals * residuals).sum(0), 0)
    return lax.while_loop(goes_on, pick, (start, left))[0]
