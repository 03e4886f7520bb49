"""Where the block-sparse product stops paying. Run `python -m benchmarks.break_even`."""

import functools
import os
from importlib.metadata import version

import jax

from benchmarks import report, sparse
from benchmarks.harness import OURS, Workload, measure

ON_CPU = jax.default_backend() == "cpu"
BATCH, SIZE = (256, 2048) if ON_CPU else (2048, 4096)
BLOCKS = 16, 32, 64, 128
DENSITIES = 0.07, 0.25, 0.5, 0.75, 1.0
PEERS = {
    "masked dense JAX": "`x @ jnp.where(mask, w, 0)`, the dense way to train the same model.",
    "dense JAX": "`x @ w` with no mask, which trains every entry.",
    "PyTorch BSR": "Its backward pass is written by hand, and it is given both `w` and `w.T`.",
}


def contenders(block, density):
    x, w = sparse.operands(BATCH, sparse.random_pattern(SIZE, block, density))
    return {
        OURS: sparse.ours(x, w),
        "masked dense JAX": sparse.masked_dense(x, w),
        "dense JAX": sparse.dense(x, w),
        "PyTorch BSR": sparse.torch_bsr(x, w),
    }


def workload(block, density):
    name = f"{density:.0%} of blocks of {block}"
    return Workload(name, functools.partial(contenders, block, density), sparse.TOLERANCE)


def table(times, peer):
    yield f"| Block | {' | '.join(f'{density:.0%}' for density in DENSITIES)} |"
    yield "|--:" * (1 + len(DENSITIES)) + "|"
    for block, row in times.items():
        yield f"| {block} | {' | '.join(f'{cell[peer] / cell[OURS]:.2f}×' for cell in row)} |"


def main():
    results = iter(measure([workload(block, density) for block in BLOCKS for density in DENSITIES]))
    times = {block: [next(results).seconds for _ in DENSITIES] for block in BLOCKS}
    hardware = f"{os.cpu_count()} CPU cores" if ON_CPU else jax.devices()[0].device_kind
    lines = [
        "# Break-even of the block-sparse product",
        "",
        f"Written by `python -m benchmarks.break_even` on {hardware}, with JAX {version('jax')} "
        f"and PyTorch {version('torch')}. See [the method](../benchmarks.md).",
        "",
        f"Each cell is the peer's time over ours, for the value and both gradients of `x @ w` at "
        f"{BATCH} × {SIZE} × {SIZE} in float32. Columns are the share of blocks that a random "
        "pattern stores.",
    ]
    for peer, note in PEERS.items():
        lines += ["", f"## Against {peer}", "", note, "", *table(times, peer)]
    page = report.TABLES / ("break-even.md" if ON_CPU else f"break-even-{jax.default_backend()}.md")
    print(*lines, sep="\n")
    page.write_text("\n".join([*lines, ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
