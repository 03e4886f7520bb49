"""Reductions that neither write their terms to memory nor drift with length."""

from jaxmask._ops.reduce.reference import SHRINK
from jaxmask._ops.reduce.rule import any_of, count_by_row, lowest, shrunk_sum, sum_over, sums

__all__ = ["SHRINK", "any_of", "count_by_row", "lowest", "shrunk_sum", "sum_over", "sums"]
