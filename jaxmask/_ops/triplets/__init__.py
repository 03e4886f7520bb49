"""The sum of the triplet hinges and how many are active, without forming a triplet."""

from jaxmask._ops.triplets.rule import total_and_active

__all__ = ["total_and_active"]
