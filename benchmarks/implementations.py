"""What each CPU implementation gains: `python -m benchmarks.implementations`."""

import functools

import jax
import numpy as np

from benchmarks import report
from benchmarks.harness import OURS, Workload, jitted, measure
from jaxmask._ops.examples import Example, all_examples


def contenders(example: Example):
    arguments = example.arguments(np.random.default_rng(0), 1)
    names = {OURS: "cpu", "without it": "xla", "reference": None}
    return {name: jitted(example.program(each), *arguments) for name, each in names.items()}


def main():
    workloads = [
        Workload(f"`{each.operation.name}`: {each.name}", functools.partial(contenders, each))
        for each in all_examples()
        if "cpu" in each.operation.implementations and each.is_typical
    ]
    rows = [report.row(result) for result in measure(workloads)]
    print(report.HEADER, *rows, sep="\n")
    title = f"What the CPU implementations gain on JAX {report.RELEASE}"
    command = "python -m benchmarks.implementations"
    report.publish(
        f"implementations-{report.RELEASE}", title, command, f"JAX {jax.__version__}", rows
    )


if __name__ == "__main__":
    main()
