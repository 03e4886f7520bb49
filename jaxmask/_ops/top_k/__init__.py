"""The k-th lowest cost over some axes, and its flat index. Ties go to the first."""

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._ops.top_k import one_by_one, reference, xla
from jaxmask._ops.top_k.one_by_one import first_lowest, flat_index, ranks_after
from jaxmask._ops.tuning import CPU

kth_lowest = Operation(
    "kth_lowest",
    reference.kth_lowest,
    xla=Implementation(xla.kth_lowest),
    cpu=Implementation(one_by_one.kth_lowest, "cpu", lambda costs, axes, k: k <= CPU.FEW_BEST),
)

__all__ = ["first_lowest", "flat_index", "kth_lowest", "ranks_after"]
