"""Measurements as Markdown, and their place in the manual."""

import os
import platform
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks.harness import OURS, Measurement

TABLES = Path(__file__).parent.parent / "docs" / "figures"
HEADER = (
    "| Work | jaxmask | Ratio | Peers, fastest first | Compile | Temporaries |\n"
    "|---|--:|--:|---|--:|--:|"
)


def row(result: Measurement) -> str:
    cells = [
        result.name,
        _duration(result.seconds[OURS]),
        f"**{result.ratio:.{0 if result.ratio >= 20 else 2}f}×**",
        ", ".join(f"{peer} {_duration(result.seconds[peer])}" for peer in result.peers),
        "" if result.compile_seconds is None else f"{result.compile_seconds:.1f} s",
        "" if result.temporary_bytes is None else f"{result.temporary_bytes / 2**20:.1f} MiB",
    ]
    return f"| {' | '.join(cells)} |"


def publish(rows: list[str], *, wide: bool) -> None:
    """Rewrite this platform's table, so that a GPU run leaves the CPU's figures alone."""
    backend = jax.default_backend()
    hardware = jax.devices()[0].device_kind
    if backend == "cpu":
        hardware = f"{os.cpu_count()} {platform.machine()} cores"
    name, title = backend, f"# {backend.upper()} figures"
    software = f"JAX {jax.__version__}"
    if wide:  # the sweep needs no PyTorch, so it runs on every supported JAX
        release = ".".join(jax.__version__.split(".")[:2])
        name, title = f"{name}-wide-{release}", f"{title}: the wide sweep on JAX {release}"
    else:
        software += f" and PyTorch {version('torch')}"
    source = (
        f"Written by `python -m benchmarks{' --wide' * wide}` on {hardware}, with {software}. "
        "See [the method](../benchmarks.md)."
    )
    page = TABLES / f"{name}.md"
    page.write_text("\n".join([title, "", source, "", HEADER, *rows, ""]), encoding="utf-8")


def _duration(seconds: float) -> str:
    scale, unit = next(
        each for each in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * each[0] >= 1
    )
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"
