"""One loop inside another, where the data decides the length of both."""

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._ops.loops import reference, xla
from jaxmask._ops.loops.reference import Loop

nested_loops = Operation(
    "loops",
    reference.nested_loops,
    xla=Implementation(xla.nested_loops),
    # A CPU does not wait to test a condition.
    nested=Implementation(reference.nested_loops, "cpu", any_layout=True),
)

__all__ = ["Loop", "nested_loops"]
