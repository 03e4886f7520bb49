import argparse
import ctypes
import importlib
import os
import platform
import re

# JAX would take most of a GPU's memory at start-up and leave PyTorch none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

from benchmarks import report
from benchmarks.harness import measure

FAMILIES = ("means", "losses", "diversity", "sparse", "softarg", "information", "training")

parser = argparse.ArgumentParser(
    prog="python -m benchmarks",
    description="Time jaxmask beside its peers. A run of every family rewrites its table in docs/.",
)
parser.add_argument("families", nargs="*", help=f"any of {', '.join(FAMILIES)}; default all")
parser.add_argument("-k", default="", help="only the rows whose name matches this pattern")
parser.add_argument("--wide", action="store_true", help="sweep sizes, dtypes and call styles")
options = parser.parse_args()

if platform.libc_ver()[0] == "glibc":
    # Left alone, glibc hands some contenders fresh pages on every call and others none, by chance.
    for option, size in ((-1, 2**30), (-2, 2**26), (-3, 2**25)):  # trim, top pad, mmap threshold
        ctypes.CDLL(None).mallopt(option, size)

print(report.HEADER)
rows = []
for family in options.families or FAMILIES:
    for workload in importlib.import_module(f"benchmarks.{family}").WORKLOADS:
        if workload.wide == options.wide and re.search(options.k, workload.name):
            rows.append(report.row(measure(workload)))
            print(rows[-1], flush=True)
if not options.families and not options.k:
    report.publish(rows, wide=options.wide)
