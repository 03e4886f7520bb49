"""Checks that contenders agree, then times them in interleaved rounds."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
from tqdm import tqdm, trange

OURS = "jaxmask"
ROUNDS = 15
ROUND_SECONDS = 0.02
# A contender slower than this per call gets three rounds: noise is a small share of it.
SLOW_SECONDS = 0.25
# Idle OpenBLAS and OpenMP threads spin for a while, and slow whatever runs next.
PAUSE_SECONDS = 0.06


@dataclass(frozen=True)
class Contender:
    """A call that returns once its result, a pytree of arrays, is ready."""

    run: Callable[[], Any]
    spins: bool = False
    compile_seconds: float | None = None
    temporary_bytes: int | None = None


@dataclass(frozen=True)
class Workload:
    """`build` gives the contenders by name, `OURS` among them.

    Each leaf of a peer's result must be within `tolerance` of ours, relative to its norm, in the
    part that `compared` keeps. `wide` marks the sweep over sizes and call styles, which runs only
    on request.
    """

    name: str
    build: Callable[[], dict[str, Contender]]
    tolerance: float = 1e-3
    wide: bool = False
    compared: Callable[[np.ndarray], np.ndarray] = np.asarray


@dataclass(frozen=True)
class Measurement:
    name: str
    seconds: dict[str, float]
    compile_seconds: float | None
    temporary_bytes: int | None

    @property
    def peers(self) -> list[str]:
        """Fastest first."""
        return sorted(self.seconds.keys() - {OURS}, key=self.seconds.__getitem__)

    @property
    def ratio(self) -> float:
        return self.seconds[self.peers[0]] / self.seconds[OURS]


def jitted(fn: Callable, *args: Any) -> Contender:
    args = jax.device_put(args)
    step = jax.jit(fn)
    start = time.perf_counter()
    compiled = step.lower(*args).compile()
    return Contender(
        lambda: jax.block_until_ready(step(*args)),
        compile_seconds=time.perf_counter() - start,
        spins="lapack_" in compiled.as_text(),
        temporary_bytes=compiled.memory_analysis().temp_size_in_bytes,
    )


def jitted_grad(loss: Callable, *args: Any, argnums: tuple[int, ...] = (0,)) -> Contender:
    """The value and gradient of `loss`, under `jit`."""
    return jitted(jax.value_and_grad(loss, argnums), *args)


def eager(fn: Callable, *args: Any) -> Contender:
    args = jax.device_put(args)
    return Contender(lambda: jax.block_until_ready(fn(*args)))


def on_host(fn: Callable, *args: Any) -> Contender:
    """A NumPy library's call."""
    return Contender(lambda: fn(*args), spins=True)


def in_float64(
    build: Callable[..., dict[str, Contender]], *args: Any, **options: Any
) -> dict[str, Contender]:
    """The contenders of `build(..., dtype=float64)`, built and run with x64 on."""
    with jax.enable_x64():
        contenders = build(*args, dtype=np.float64, **options)
    return {
        name: replace(each, run=jax.enable_x64()(each.run)) for name, each in contenders.items()
    }


def torch_device() -> str:
    """The device that JAX is using, as torch names it."""
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def torch_call(fn: Callable, *args: Any) -> Contender:
    import torch

    device = torch_device()
    tensors = [torch.tensor(np.asarray(each), device=device) for each in args]

    def run() -> Any:
        result = fn(*tensors)
        if device == "cuda":
            torch.cuda.synchronize()
        return result

    return Contender(run, spins=True)


def torch_grad(
    loss: Callable, *args: Any, argnums: tuple[int, ...] = (0,), compiled: bool = False
) -> Contender:
    """The value and gradient of `loss` in PyTorch, eager or under `torch.compile`."""
    import torch

    loss = torch.compile(loss, dynamic=False) if compiled else loss

    def step(*tensors: Any) -> Any:
        wanted = [tensors[place].requires_grad_() for place in argnums]
        value = loss(*tensors)
        # A sum's gradient is a view of one number until something, as `.grad` would, stores it.
        return value, [each.contiguous() for each in torch.autograd.grad(value, wanted)]

    return torch_call(step, *args)


def measure(workloads: list[Workload]) -> list[Measurement]:
    """Each round visits every workload, so that no slow spell covers all of one's rounds."""
    races = [_Race(workload) for workload in tqdm(workloads, desc="compiling", leave=False)]
    for turn in trange(ROUNDS, desc="timing", leave=False):
        for race in races:
            race.run_round(turn)
    return [race.result() for race in races]


class _Race:
    def __init__(self, workload: Workload):
        self.name, self.contenders = workload.name, workload.build()
        _check_agreement(workload, {name: each.run() for name, each in self.contenders.items()})
        self.once = {name: _time(each, 1) for name, each in self.contenders.items()}
        self.samples: dict[str, list[float]] = {name: [] for name in self.contenders}

    def run_round(self, turn: int) -> None:
        for name, contender in self.contenders.items():
            calls = max(1, int(ROUND_SECONDS / self.once[name]))
            if self.once[name] < SLOW_SECONDS:
                _time(contender, max(1, calls // 2))  # wakes the cores and fills the caches
            elif turn % 5:
                continue
            self.samples[name].append(_time(contender, calls))
            if contender.spins:
                time.sleep(PAUSE_SECONDS)

    def result(self) -> Measurement:
        seconds = {name: float(np.percentile(each, 10)) for name, each in self.samples.items()}
        ours = self.contenders[OURS]
        return Measurement(self.name, seconds, ours.compile_seconds, ours.temporary_bytes)


def _time(contender: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        contender.run()
    return (time.perf_counter() - start) / calls


def _check_agreement(workload: Workload, results: dict[str, Any]) -> None:
    def arrays(result: Any) -> list[np.ndarray]:
        leaves = jax.tree.leaves(result)
        leaves = [
            leaf.detach().double().cpu() if hasattr(leaf, "detach") else leaf for leaf in leaves
        ]
        return [workload.compared(np.asarray(leaf).astype(np.float64)).ravel() for leaf in leaves]

    ours = arrays(results.pop(OURS))
    for name, result in results.items():
        for expected, got in zip(ours, arrays(result), strict=True):
            error, size = np.linalg.norm(got - expected), np.linalg.norm(expected)
            if not error <= workload.tolerance * size:
                raise AssertionError(f"{workload.name}: {name} is off by {error:.3g} of {size:.3g}")
