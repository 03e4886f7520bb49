import argparse
import importlib
import re
from importlib.metadata import version

import jax

from benchmarks import report
from benchmarks.harness import measure

FAMILIES = (
    "means",
    "losses",
    "pairs",
    "diversity",
    "sparse",
    "softarg",
    "information",
    "training",
    "models",
)

parser = argparse.ArgumentParser(
    prog="python -m benchmarks",
    description="Time jaxmask beside its peers. A run of every family rewrites its table in docs/.",
)
parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; default all")
parser.add_argument("-k", default="", help="only the rows whose name matches this pattern")
parser.add_argument("--wide", action="store_true", help="sweep sizes, dtypes and call styles")
options = parser.parse_args()

workloads = [
    workload
    for family in options.families or FAMILIES
    for workload in importlib.import_module(f"benchmarks.{family}").WORKLOADS
    if workload.wide == options.wide and re.search(options.k, workload.name)
]
rows = [report.row(result) for result in measure(workloads)]
print(report.HEADER, *rows, sep="\n")
if not options.families and not options.k:
    # Each platform has its own table, so that a GPU run leaves the CPU's figures alone.
    name, software = jax.default_backend(), f"JAX {jax.__version__}"
    title = f"{name.upper()} figures"
    if options.wide:  # the sweep needs no PyTorch, so it runs on every supported JAX
        name += f"-wide-{report.RELEASE}"
        title += f": the wide sweep on JAX {report.RELEASE}"
    else:
        software += f" and PyTorch {version('torch')}"
    report.publish(name, title, f"python -m benchmarks{' --wide' * options.wide}", software, rows)
