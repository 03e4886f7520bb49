"""The determinant of a semidefinite matrix: factor it, then read the value with its derivatives."""

from jaxmask._ops.logdet.factor import (
    Factored,
    factor,
    factor_or_doubt,
    factor_regular,
    refactor_if,
)
from jaxmask._ops.logdet.rule import determinant

__all__ = ["Factored", "determinant", "factor", "factor_or_doubt", "factor_regular", "refactor_if"]
