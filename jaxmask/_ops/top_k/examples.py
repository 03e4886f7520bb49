import functools

from jaxmask._ops.examples import Example, normal
from jaxmask._ops.top_k import kth_lowest, reference

EXAMPLES = [
    Example(
        kth_lowest,
        "the 12th of 192, with ties",
        functools.partial(kth_lowest, axes=(1,), k=12),
        functools.partial(reference.kth_lowest, axes=(1,), k=12),
        lambda rng, size: (normal(rng, size, 192, 2048).round(1),),
        differentiable=False,
    )
]
