"""What the GPU compiler makes of jaxmask and of plain JAX: `python -m benchmarks.gpu_counts`."""

import argparse
import functools
import re

import jax
import jax.numpy as jnp
from tqdm import tqdm

jax.config.update("jax_platforms", "cpu")

import jaxmask as jm  # noqa: E402
from benchmarks import diversity, hlo, information, losses, means, pairs, softarg  # noqa: E402
from benchmarks.gpu_compiler import CARDS, compile_for  # noqa: E402
from benchmarks.report import TABLES  # noqa: E402
from jaxmask._ops.loops import nested_loops  # noqa: E402


def floats(*shape, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def labelled(*shape, dtype=jnp.float32):
    return floats(*shape, dtype=dtype), jax.ShapeDtypeStruct(shape[:1], jnp.int32)


def head(tokens, features, classes):
    hidden, labels = labelled(tokens, features)
    return hidden, floats(classes, features), labels


def gradients(ours, plain, *args, argnums=0):
    return jax.value_and_grad(ours, argnums), jax.value_and_grad(plain, argnums), args, args


def summed(fn):
    return lambda *args: jnp.square(fn(*args)).sum()


def determinants(*shape):
    mapped = (lambda fn: summed(jax.vmap(fn))) if len(shape) == 3 else (lambda fn: fn)
    return gradients(mapped(jm.log_dpp_diversity), mapped(diversity.plain_dpp), floats(*shape))


def triplets(*shape):
    ours, plain, args, _ = gradients(jm.triplet_loss, pairs.gathered_triplet, *labelled(*shape))
    return ours, plain, args, (*args, jax.ShapeDtypeStruct((shape[0], 3), jnp.int32))


def product(block, density, kind=jm.BlockSparse):
    pattern = jm.BlockPattern.random(jax.random.key(0), (8192, 8192), block, density)
    w = jax.eval_shape(lambda: kind.init(jax.random.key(0), pattern, jnp.bfloat16))
    x, dense = (floats(rows, 8192, dtype=jnp.bfloat16) for rows in (4096, 8192))
    step = jax.value_and_grad(summed(lambda x, w: x @ w), (0, 1), allow_int=True)
    return step, step, (x, w), (x, dense)


def selection():
    def ours(x, quality):
        return jm.select_diverse(x, 50, quality=quality)

    args = floats(5000, 64), floats(5000)
    return ours, functools.partial(diversity.plain_greedy, k=50, cosine=False), args, args


def solver():
    def nested(*problem):
        with nested_loops.using("nested"):
            return jm.solve_rate_distortion(*problem)

    args = floats(64), floats(64, 64), floats()
    return jm.solve_rate_distortion, nested, args, args


def plain_cross_entropy(logits, labels):
    return losses.plain_cross_entropy(logits.astype(jnp.float32), labels)


def rows():
    """By name: our program, plain JAX's, and the arguments of each."""
    along = functools.partial(functools.partial, axis=1)
    return {
        "`nonzero_mean`, 2^27": gradients(jm.nonzero_mean, means.plain, floats(2**27)),
        "`cross_entropy`, 8192 × 131,072, bfloat16": gradients(
            jm.cross_entropy, plain_cross_entropy, *labelled(8192, 2**17, dtype=jnp.bfloat16)
        ),
        "`triplet_loss`, 4096 × 128, classes of 4": triplets(4096, 128),
        "`linear_cross_entropy`, 4096 × 768 × 50,257": gradients(
            jm.linear_cross_entropy, losses.plain_head, *head(4096, 768, 50_257), argnums=(0, 1)
        ),
        "`contrastive_loss`, 4096 × 128": gradients(
            pairs.our_contrastive, pairs.plain_contrastive, *labelled(4096, 128)
        ),
        "`info_nce_loss`, 4096 × 128": gradients(
            jm.info_nce_loss, pairs.plain_info_nce, *labelled(4096, 128)
        ),
        "`log_dpp_diversity`, 10 × 100": determinants(10, 100),
        "`log_dpp_diversity`, `vmap` over 1024 × 8 × 32": determinants(1024, 8, 32),
        "`log_dpp_diversity`, 256 × 128": determinants(256, 128),
        "`log_dpp_diversity`, 4096 × 128": determinants(4096, 128),
        "`vendi_score`, 100,000 × 128": gradients(
            jm.vendi_score, diversity.plain_vendi, floats(100_000, 128)
        ),
        "`select_diverse`, 50 of 5000 × 64, no gradient": selection(),
        "`x @ w`, 4096 × 8192², bfloat16, 10% of blocks of 128": product(128, 0.1),
        "`x @ w`, the same with 30%": product(128, 0.3),
        "`x @ w`, the same with 10% of blocks of 32": product(32, 0.1),
        "`x @ w`, the same with 5% of blocks of 128, traced": product(
            128, 0.05, jm.DynamicBlockSparse
        ),
        "`soft_argmin`, (8, 192, 256, 512) over axis 1": gradients(
            summed(along(jm.soft_argmin)), summed(along(softarg.plain)), floats(8, 192, 256, 512)
        ),
        "`solve_rate_distortion`, 64 × 64, four steps, beside one step of nested loops": solver(),
        "`mutual_information`, 4096 × 4096": gradients(
            jm.mutual_information,
            information.plain_information,
            floats(4096),
            floats(4096, 4096),
            argnums=1,
        ),
    }


def cells(card, program, args):
    compiled = compile_for(card, program, *args)
    counts = hlo.count(compiled.as_text())
    sizes = counts["bytes"], compiled.memory_analysis().temp_size_in_bytes
    return [
        *(str(int(counts[key])) for key in ("launches", "branches", "loops")),
        *(f"{size / 2**20:.{0 if size > 2**24 else 2}f}" for size in sizes),
    ]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--card", choices=CARDS, default="H100")
    parser.add_argument("-k", default="", help="only the rows whose name matches this pattern")
    options = parser.parse_args()
    lines = [
        f"# The GPU compiler's counts for an {options.card}",
        "",
        f"Written by `python -m benchmarks.gpu_counts`, with JAX {jax.__version__}. These are "
        "counts, not timings: nothing ran. Each cell is jaxmask / plain JAX, for the value and "
        "gradient. See [the method](../benchmarks.md#the-gpu-compilers-counts).",
        "",
        "| Work | Launches | Branches | Loops | Moved, MiB | Temporaries, MiB |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    wanted = {name: row for name, row in rows().items() if re.search(options.k, name)}
    for name, (ours, plain, our_args, plain_args) in tqdm(wanted.items(), leave=False):
        both = cells(options.card, ours, our_args), cells(options.card, plain, plain_args)
        lines.append(f"| {name} | {' | '.join(map(' / '.join, zip(*both, strict=True)))} |")
    print(*lines, sep="\n")
    if options.card == "H100" and not options.k:
        (TABLES / "gpu-counts.md").write_text("\n".join([*lines, ""]), encoding="utf-8")


if __name__ == "__main__":
    main()
