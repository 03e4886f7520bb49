"""The determinant of a semidefinite matrix: factor it, then read the value with its derivatives."""

from jaxmask._ops.logdet.factor import (
    INVERT,
    TRUSTED_EIGENVALUE,
    Factored,
    factor,
    factor_or_doubt,
    factor_regular,
    refactor_if,
)
from jaxmask._ops.logdet.rule import determinant
from jaxmask._ops.logdet.xla import diagonal

__all__ = [
    "INVERT",
    "TRUSTED_EIGENVALUE",
    "Factored",
    "determinant",
    "diagonal",
    "factor",
    "factor_or_doubt",
    "factor_regular",
    "refactor_if",
]
