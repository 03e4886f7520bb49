import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxmask._core.precision import matmul
from jaxmask._ops.examples import Example
from jaxmask._ops.iterate import iterate, reference


def _markov_chain(transitions: Array, steps: Array) -> Array:
    start = jnp.zeros_like(transitions[0]).at[0].set(1)
    return lax.fori_loop(0, steps, lambda _, state: matmul(state, transitions), start)


def _chains(rng: np.random.Generator, size: int) -> tuple[np.ndarray, np.ndarray]:
    transitions = rng.dirichlet(np.ones(64), (32 * size, 64)).astype(np.float32)
    return transitions, rng.geometric(1 / 50, len(transitions))


EXAMPLES = [
    Example(
        iterate,
        "`vmap` over loops of unequal length",
        jax.vmap(lambda *problem: iterate(_markov_chain, *problem)),
        jax.vmap(lambda *problem: reference.iterate(_markov_chain, *problem)),
        _chains,
        differentiable=False,
    )
]
