"""The eigenvectors of a symmetric matrix, in the order of their eigenvalues."""

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._ops.eigh import cpu, reference

eigenvectors = Operation(
    "eigenvectors", reference.eigenvectors, cpu=Implementation(cpu.eigenvectors, "cpu", cpu.suits)
)
