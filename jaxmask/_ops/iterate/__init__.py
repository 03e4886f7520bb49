"""Running a function whose loops take as many steps as its data needs."""

from jaxmask._core.dispatch import Implementation, Operation
from jaxmask._ops.iterate import cpu, reference

iterate = Operation("iterate", reference.iterate, cpu=Implementation(cpu.iterate, "cpu"))
