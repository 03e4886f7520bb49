from jax import Array

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.softmax import reference, rule


def _mean(scores: Array, values: Array) -> Array:
    return rule.softmax(scores, (1,), values).means[0]


EXAMPLES = [
    Example(
        rule.EXP,
        "a mean under a softmax",
        _mean,
        lambda scores, values: reference.softmax_mean(scores, values, 1),
        lambda rng, size: (5 * normal(rng, 2 * size, 192, 4096), normal(rng, 1, 192, 1)),
    )
]
