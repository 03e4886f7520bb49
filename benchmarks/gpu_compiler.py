"""XLA's own GPU compiler, on a machine that has neither a GPU nor a driver.

It needs the `gpu-compiler` extra, and `JAX_PLATFORMS=cpu` set before JAX starts.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.experimental import topologies

# Autotuning, and the sizing of a radix sort's scratch memory, would need the device.
_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_cub_radix_sort": False}


class Card(NamedTuple):
    """From NVIDIA's data sheets."""

    name: str
    capability: tuple[int, int]
    multiprocessors: int
    lanes: int
    shared_kib: int
    threads: int
    gigabytes_per_second: int
    l2_mib: int
    gigahertz: float
    memory_gib: int


CARDS = {
    "H100": Card("NVIDIA H100 80GB HBM3", (9, 0), 132, 128, 228, 2048, 3352, 50, 1.98, 79),
    "A100": Card("NVIDIA A100-SXM4-80GB", (8, 0), 108, 64, 164, 2048, 2039, 40, 1.41, 79),
    "L4": Card("NVIDIA L4", (8, 9), 58, 128, 100, 1536, 300, 48, 2.04, 22),
    "T4": Card("Tesla T4", (7, 5), 40, 64, 64, 1024, 320, 4, 1.59, 15),
}


def compile_for(card: str, fn: Callable, *args: Any) -> Any:
    """`fn` compiled for one of `CARDS`. The arguments need only shapes and dtypes."""
    sharding = jax.sharding.SingleDeviceSharding(_device(card))
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), args)
    return jax.jit(fn).lower(*types).compile(_OPTIONS)


@functools.cache
def _device(name: str) -> Any:
    card = CARDS[name]
    major, minor = card.capability
    capability: dict[str, Any] = {"major": major, "minor": minor}
    if major >= 9:
        capability["feature_extension"] = "ACCELERATED_FEATURES"
    reserved_kib = 1 if major >= 8 else 0
    device = {
        "name": f'"{card.name}"',
        "cuda_compute_capability": capability,
        "core_count": card.multiprocessors,
        "fpus_per_core": card.lanes,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": card.memory_gib * 2**30,
        "memory_bandwidth": card.gigabytes_per_second * 10**9,
        "l2_cache_size": card.l2_mib * 2**20,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - reserved_kib) * 2**10,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": card.threads,
        "registers_per_block_limit": 2**16,
        "registers_per_core_limit": 2**16,
        **_per_axis("block_dim_limit", 2**31 - 1, 2**16 - 1, 2**16 - 1),
        **_per_axis("thread_dim_limit", 1024, 1024, 64),
        **dict.fromkeys(
            ("driver_version", "runtime_version", "compile_time_toolkit_version"), '"13.0.0"'
        ),
        "dnn_version": '"9.10.0"',
        "cub_version": '"3.1.2"',
    }
    target = {
        "gpu_device_info": device,
        "platform_name": '"CUDA"',
        "device_description_str": device["name"],
        "dnn_version_info": {"major": 9, "minor": 10},
        "runtime_version": {"major": 13},
    }
    config = _text_proto(target)
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology="1x1x1"
    ).devices[0]


def _per_axis(name: str, *limits: int) -> dict[str, int]:
    return {f"{name}_{axis}": limit for axis, limit in zip("xyz", limits, strict=True)}


def _text_proto(fields: dict[str, Any]) -> str:
    return " ".join(
        f"{name} {{ {_text_proto(value)} }}" if isinstance(value, dict) else f"{name}: {value}"
        for name, value in fields.items()
    )
