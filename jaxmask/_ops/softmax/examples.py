import jax
import jax.numpy as jnp
from jax import Array

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.softmax import reference, rule


def _mean(scores: Array, values: Array) -> Array:
    return rule.softmax(scores, (1,), values).means[0]


def _log_sum_exp(scores: Array) -> Array:
    peak, total = rule.peak_and_total(scores, None, exp=jnp.exp)
    return peak + jnp.log(total)


EXAMPLES = [
    Example(
        rule.EXP,
        "a mean under a softmax",
        _mean,
        lambda scores, values: reference.softmax_mean(scores, values, 1),
        lambda rng, size: (5 * normal(rng, 2 * size, 192, 4096), normal(rng, 1, 192, 1)),
    ),
    Example(
        rule.peak_and_total,
        "the log-sum-exp of long rows",
        _log_sum_exp,
        lambda scores: jax.nn.logsumexp(scores, -1, keepdims=True),
        lambda rng, size: (normal(rng, 128 * size**2, 8192 * size),),
    ),
]
