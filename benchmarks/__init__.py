"""jaxmask beside its peers. Run `python -m benchmarks --help`."""

import ctypes
import os
import platform

# JAX would take most of a GPU's memory at start-up and leave PyTorch none.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

if platform.libc_ver()[0] == "glibc":
    # Left alone, glibc hands some contenders fresh pages on every call and others none, by chance.
    for option, size in ((-1, 2**30), (-2, 2**26), (-3, 2**25)):  # trim, top pad, mmap threshold
        ctypes.CDLL(None).mallopt(option, size)
