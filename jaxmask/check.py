"""Is jaxmask right on this device? Run `python -m jaxmask.check`.

It compares each implementation that can run here with its plain formula, value and gradient, and
times both. It exits with status 1 if any differs.
"""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxmask as jm
from jaxmask._ops.examples import Example, all_examples, largest_error

TOLERANCE = 1e-4
_SECONDS_PER_TIMING = 0.1


class Row(NamedTuple):
    """One comparison. A call that raised has an infinite error, and says why in `problem`."""

    operation: str
    example: str
    implementation: str
    error: float
    seconds: float = np.nan
    reference_seconds: float = np.nan
    problem: str = ""
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def run(progress: Callable[[str], Any] = lambda _: None) -> list[Row]:
    """Every comparison, on JAX's default device."""
    jobs: list[tuple[str, Callable[[], Iterator[Row]]]]
    jobs = [(each.operation.name, functools.partial(_compare, each)) for each in all_examples()]
    if _platform() != "tpu":
        jobs.append(("float64", _check_float64))
    rows = []
    for done, (name, job) in enumerate(jobs):
        progress(f"[{done + 1}/{len(jobs)}] {name}")
        try:
            rows.extend(job())
        except Exception as error:  # a kernel that does not compile must not hide the other rows
            rows.append(Row(name, "", "", np.inf, problem=f"{type(error).__name__}: {error}"))
    return rows


def _compare(example: Example) -> Iterator[Row]:
    size = 1 if _platform() == "cpu" else 4
    arguments = jax.device_put(example.arguments(np.random.default_rng(0), size))
    expected, reference_seconds = _timed(example.program(None), *arguments)
    for name, implementation in example.implementations(_platform(), jax.devices()[0]).items():
        if implementation.platform in (None, _platform()):
            result, seconds = _timed(example.program(name), *arguments)
            error = largest_error(result, expected)
            row = Row(example.operation.name, example.name, name, error, seconds, reference_seconds)
            yield row._replace(tolerance=example.tolerance or TOLERANCE)


def _check_float64() -> Iterator[Row]:
    """A matrix that float32 cannot hold, against NumPy."""
    x = np.random.default_rng(0).standard_normal((48, 2)).astype(np.float32)
    offsets = x[:, None].astype(float) - x[None]
    matrix = np.exp(-(offsets**2).sum(-1))
    gradient = -4 * np.einsum("ij,ijd->id", np.linalg.inv(matrix) * matrix, offsets)
    log_det = functools.partial(jm.log_dpp_diversity, kernel=jm.ExponentialKernel("sqeuclidean"))
    result, seconds = _timed(jax.value_and_grad(log_det), x)
    error = largest_error(result, (np.linalg.slogdet(matrix)[1], gradient))
    yield Row("float64", "log det of a Gaussian kernel on close points", "xla", error, seconds)


def _timed(program: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """The result, and the time of the fastest call."""
    compiled = jax.jit(program)
    result, times = jax.block_until_ready(compiled(*arguments)), []
    while sum(times) < _SECONDS_PER_TIMING:
        start = time.perf_counter()
        jax.block_until_ready(compiled(*arguments))
        times.append(time.perf_counter() - start)
    return result, min(times)


def _platform() -> str:
    return {"gpu": "cuda"}.get(jax.default_backend(), jax.default_backend())


def table(rows: list[Row]) -> str:
    """The rows as text, under the names of the device and the versions."""

    def milliseconds(seconds: float) -> str:
        return "" if np.isnan(seconds) else f"{seconds * 1e3:.3f}"

    cells = [("Operation", "Example", "Runs as", "Error", "Time, ms", "Formula, ms", "")] + [
        (
            *row[:3],
            f"{row.error:.0e}",
            milliseconds(row.seconds),
            milliseconds(row.reference_seconds),
            "ok" if row.passed else f"WRONG {row.problem:.200}",
        )
        for row in rows
    ]
    widths = [max(len(line[column]) for line in cells) for column in range(6)]
    lines = (
        "  ".join([*map(format, line[:6], map("{}{}".format, "<<<>>>", widths)), line[6]]).rstrip()
        for line in cells
    )
    versions = ", ".join(f"{name} {version(name)}" for name in ("jaxmask", "jax", "jaxlib"))
    return "\n".join([f"{jax.devices()[0].device_kind} ({_platform()}); {versions}", "", *lines])


def main() -> int:
    rows = run(functools.partial(print, file=sys.stderr, flush=True))
    wrong = sum(not row.passed for row in rows)
    print(table(rows), end="\n\n")
    print(f"{len(rows) - wrong} of {len(rows)} agree, in float32 to within {TOLERANCE:.0e}.")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
