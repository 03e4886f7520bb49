"""The softmax of scores that may be masked with `-inf`, or all masked."""

from jaxmask._ops.softmax.rule import (
    Softmax,
    exp_of_nonpositive,
    log_weights,
    peak_and_total,
    softmax,
)

__all__ = ["Softmax", "exp_of_nonpositive", "log_weights", "peak_and_total", "softmax"]
