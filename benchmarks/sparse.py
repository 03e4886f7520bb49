"""The block-sparse product and partly trainable parameters, beside dense JAX and PyTorch."""

import dataclasses
import functools
import operator
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxmask as jm
from benchmarks.harness import (
    OURS,
    Contender,
    Workload,
    eager,
    in_float64,
    jitted,
    jitted_grad,
    torch_device,
)


def random_pattern(size, block, density):
    return jm.BlockPattern.random(jax.random.key(0), size, block, density)


def operands(batch, pattern, dtype=jnp.float32):
    x = np.random.default_rng(0).standard_normal((batch, pattern.shape[0]), np.float32)
    return jnp.asarray(x, dtype), jm.BlockSparse.init(jax.random.key(1), pattern, dtype)


def value_and_gradients(product):
    def loss(x, w, *rest):
        return jnp.sum(jnp.square(product(x, w, *rest)), dtype=jnp.result_type(x, jnp.float32))

    return jax.value_and_grad(loss, (0, 1))


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Converted:
    """A result that is converted when the harness compares it, and not while it is timed."""

    result: object
    convert: object

    def tree_flatten(self):
        return [self.convert(self.result)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return children[0]


def compared_as(convert, contender):
    return dataclasses.replace(contender, run=lambda: Converted(contender.run(), convert))


def on_stored_blocks(contender, pattern):
    """A dense peer's weight gradient is compared on the stored blocks, and is timed whole."""

    def comparable(result):
        value, (dx, dw) = result
        if not isinstance(dw, jax.Array):
            dw = dw.float().cpu().numpy()
        return value, (dx, jm.BlockSparse.from_dense(dw, pattern))

    return compared_as(comparable, contender)


def ours(x, w, product=operator.matmul):
    return jitted(value_and_gradients(product), x, w)


def dense(x, w):
    return on_stored_blocks(jitted(value_and_gradients(jnp.matmul), x, w.todense()), w.pattern)


def masked_dense(x, w, product=operator.matmul):
    step = value_and_gradients(lambda x, w, mask: product(x, jnp.where(mask, w, 0)))
    return on_stored_blocks(jitted(step, x, w.todense(), w.pattern.to_mask()), w.pattern)


def gathered_product(x, blocks, rows, cols, columns):
    """What a user who knows the problem writes: gather, a batched matmul, and `segment_sum`."""
    inputs = x.reshape(len(x), -1, blocks.shape[1]).swapaxes(0, 1)[rows]
    return jax.ops.segment_sum(inputs @ blocks, cols, columns).swapaxes(0, 1).reshape(len(x), -1)


def gathered(x, w):
    product = functools.partial(gathered_product, columns=len(w.pattern.col_sizes))
    places = w.pattern.block_rows, w.pattern.block_cols
    return jitted(value_and_gradients(product), x, *w.blocks, *places)


def traced(x, w):
    def product(x, values, indices):
        return x @ jm.combine(values, indices)

    return jitted(value_and_gradients(product), x, *jm.partition(w.to_dynamic(), True))


def to_torch(array):
    import torch

    tensor = torch.tensor(np.asarray(array, np.float32), device=torch_device())
    return tensor.to(getattr(torch, array.dtype.name))


def to_bsr(w):
    warnings.filterwarnings("ignore", "Sparse")
    return to_torch(w.todense()).to_sparse_bsr(w.blocks[0].shape[1:])


def in_torch(step):
    import torch

    def run():
        result = step()
        if torch_device() == "cuda":
            torch.cuda.synchronize()
        return result

    return Contender(run, spins=True)


def torch_dense(x, w):
    import torch

    x, matrix = to_torch(x).requires_grad_(), to_torch(w.todense()).requires_grad_()

    def step():
        value = (x @ matrix).square().sum(dtype=torch.float32)
        return value, torch.autograd.grad(value, (x, matrix))

    return on_stored_blocks(in_torch(step), w.pattern)


def torch_bsr(x, w):
    """PyTorch cannot differentiate a BSR product, so the backward pass is written out.

    It is given both layouts of the weights for nothing.
    """
    import torch

    bsr, bsr_t, features = to_bsr(w), to_bsr(w.T), to_torch(x.T)
    rows, cols = (
        torch.tensor(index, device=torch_device())
        for index in (w.pattern.block_rows, w.pattern.block_cols)
    )
    _, height, width = w.blocks[0].shape

    def step():
        y = bsr_t @ features
        g = 2 * y
        dw = features.view(-1, height, len(x))[rows] @ g.view(-1, width, len(x))[cols].mT
        return y.square().sum(dtype=torch.float32), ((bsr @ g).T, dw)

    return in_torch(step)


def headline(batch, size, block, density, dtype=jnp.float32):
    x, w = operands(batch, random_pattern(size, block, density), dtype)
    return {
        OURS: ours(x, w),
        "JAX, gathered": gathered(x, w),
        "dense JAX": dense(x, w),
        "dense PyTorch": torch_dense(x, w),
        "PyTorch BSR": torch_bsr(x, w),
    }


def traced_pattern(batch, size, block, density, dtype):
    x, w = operands(batch, random_pattern(size, block, density), dtype)
    return {
        OURS: traced(x, w),
        "jaxmask, static pattern": ours(x, w),
        "JAX, gathered": gathered(x, w),
    }


def traced_and_masked(batch, pattern, dtype=jnp.float32):
    x, w = operands(batch, pattern(), dtype)
    return {
        OURS: traced(x, w),
        "JAX, gathered": gathered(x, w),
        "masked dense JAX": masked_dense(x, w),
    }


def forward_only(batch, size, block, density, dtype):
    x, w = operands(batch, random_pattern(size, block, density), dtype)
    bsr, features = to_bsr(w), to_torch(x.T)
    return {OURS: jitted(jm.sparse_matmul, w, x.T), "PyTorch BSR": in_torch(lambda: bsr @ features)}


def masked(batch, pattern, dtype=jnp.float32, product=operator.matmul):
    x, w = operands(batch, pattern(), dtype)
    return {OURS: ours(x, w, product), "masked dense JAX": masked_dense(x, w, product)}


def called(batch, pattern):
    x, w = operands(batch, pattern())
    return {OURS: eager(jm.sparse_matmul, x, w), "dense JAX": eager(jnp.matmul, x, w.todense())}


def ten_rows():
    """One AdamW step on ten rows of an embedding. The peer masks the update of the whole table."""
    table = jax.random.normal(jax.random.key(0), (20_000, 256))
    rows, tokens = np.arange(20_000)[:, None] % 2000 == 0, np.arange(0, 20_000, 40)
    optimizer = optax.adamw(0.01)

    def step(whole, params, state, fixed):
        loss, gradient = jax.value_and_grad(lambda p: jnp.sin(whole(p, fixed)[tokens]).sum())(
            params
        )
        updates, state = optimizer.update(gradient, state, params)
        return loss, updates, state

    def partitioned(values, state, frozen):
        loss, updates, state = step(jm.combine, values, state, frozen)
        return loss, values + updates, state

    def plain(table, state, rows):
        loss, updates, state = step(lambda table, _: table, table, state, None)
        return loss, jnp.where(rows, table + updates, table), state

    values, frozen = jm.partition(table, rows)
    return {
        OURS: compared_as(
            lambda out: out[:2], jitted(partitioned, values, optimizer.init(values), frozen)
        ),
        "masked update": compared_as(
            lambda out: (out[0], out[1][rows[:, 0]]),
            jitted(plain, table, optimizer.init(table), rows),
        ),
    }


def new_tokens():
    """The gradient of eight new rows of a table. The peer keeps them in an array of their own."""
    table = jax.random.normal(jax.random.key(0), (30_530, 384))
    tokens = np.random.default_rng(0).integers(30_400, 30_530, 128)
    values, frozen = jm.partition(table, np.arange(30_530)[:, None] >= 30_522)

    def lazily(values, frozen, tokens):
        return jnp.sin(jm.combine(values, frozen, lazy=True)[tokens]).sum()

    def by_hand(values, table, tokens):
        return jnp.sin(
            jnp.where(tokens[:, None] >= 30_522, values[tokens - 30_522], table[tokens])
        ).sum()

    return {
        OURS: jitted_grad(lazily, values, frozen, tokens),
        "two arrays, by hand": jitted_grad(by_hand, values, table, tokens),
    }


def stock_layers():
    """Two layers that were written for arrays. The peer masks their dense weights."""
    x, w = operands(256, USUAL())

    def layers(x, w):
        return jnp.einsum("bi,oi->bo", jax.nn.relu(jnp.dot(x, w)), w)

    return {OURS: ours(x, w, jm.sparsify(layers)), "masked dense JAX": masked_dense(x, w, layers)}


def regrowth():
    """RigL's move from a dense gradient. The peer keeps a dense matrix and a mask of its blocks."""
    d = jm.DynamicBlockSparse.init(jax.random.key(0), USUAL())
    gradient = jax.random.normal(jax.random.key(1), d.shape)

    def plain(w, mask, gradient):
        blocks = w.reshape(32, 64, 32, 64)
        norms, scores = (
            jnp.sum(each**2, (1, 3)) for each in (blocks, gradient.reshape(blocks.shape))
        )
        kept = mask & (norms > jnp.sort(jnp.where(mask, norms, jnp.inf), None)[29])
        grown = ~mask & (scores >= jnp.sort(jnp.where(mask, 0, scores), None)[-30])
        return jnp.where(kept[:, None, :, None], blocks, 0).reshape(w.shape), kept | grown

    step = jitted(lambda d, gradient: jm.regrow(d, jm.block_norms(gradient, 64), 30), d, gradient)
    return {
        OURS: compared_as(lambda d: (d.todense(), d.pattern.block_mask), step),
        "masked dense JAX": jitted(plain, d.todense(), d.pattern.block_mask, gradient),
    }


def square():
    _, w = operands(1, USUAL())
    return {
        OURS: compared_as(lambda w: w.todense(), jitted(operator.matmul, w, w)),
        "dense JAX": jitted(operator.matmul, w.todense(), w.todense()),
    }


def added():
    """The peer knows where each operand's blocks go in the sum."""
    patterns = USUAL(), jm.BlockPattern.random(jax.random.key(1), 2048, 64, 0.1)
    a, b = (operands(1, each)[1] for each in patterns)
    union = (a + b).pattern
    slots = [union.find(each.block_rows, each.block_cols) for each in patterns]

    def plain(a, b):
        return jnp.zeros((len(union.block_rows), 64, 64)).at[slots[0]].set(a).at[slots[1]].add(b)

    return {OURS: jitted(operator.add, a, b), "JAX, scattered": jitted(plain, *a.blocks, *b.blocks)}


def on_grid(matrix):
    return matrix.reshape(len(matrix) // 64, 64, -1, 64)


def plain_norms(matrix):
    return jnp.sqrt(jnp.sum(on_grid(matrix) ** 2, (1, 3)))


def group_lasso():
    matrix = jax.random.normal(jax.random.key(0), (2048, 2048))
    return {
        OURS: jitted_grad(lambda w: jm.block_norms(w, 64).sum(), matrix),
        "plain JAX": jitted_grad(lambda w: plain_norms(w).sum(), matrix),
    }


@jax.jit
def plain_blocks(matrices, places):
    return [on_grid(w)[rows, :, cols] for w, (rows, cols) in zip(matrices, places, strict=True)]


def pruned(prune, count, size):
    """The peer too ranks on the host, since each matrix's share decides a shape."""
    matrices = list(jax.random.normal(jax.random.key(0), (count, size, size)))
    all_norms = jax.jit(lambda matrices: jnp.stack(list(map(plain_norms, matrices))))

    def plain(matrices):
        norms = np.asarray(all_norms(matrices))
        least = np.sort(norms, None)[-round(0.1 * norms.size)]
        return plain_blocks(matrices, [np.nonzero(each >= least) for each in norms])

    return {OURS: eager(prune, matrices), "plain JAX": eager(plain, matrices)}


def moved_moments():
    """Adam's state follows a matrix that has been pruned."""
    _, w = operands(1, USUAL())
    matrix, adam = jax.random.normal(jax.random.key(0), w.shape), optax.scale_by_adam()
    _, state = adam.update(matrix, adam.init(matrix))
    places = [(w.pattern.block_rows, w.pattern.block_cols)] * 2
    return {
        OURS: eager(jm.repattern, state, w),
        "plain JAX": eager(lambda state: (state.count, plain_blocks(state[1:], places)), state),
    }


def cleared_moments():
    """Adam's state follows `regrow`. The peer knows that a kept block keeps its slot."""
    old = operands(1, USUAL())[1].to_dynamic()
    new = jm.regrow(old, jax.random.uniform(jax.random.key(0), old.grid), 30)
    values, adam = jm.partition(old, True)[0], optax.scale_by_adam()
    _, state = adam.update(values, adam.init(values))

    def plain(state, new, old):
        kept = (new.block_rows == old.block_rows) & (new.block_cols == old.block_cols)
        return state.count, jax.tree.map(lambda m: jnp.where(kept[:, None, None], m, 0), state[1:])

    def follow(state, new, old):
        return jm.repattern(state, new, previous=old)

    return {OURS: jitted(follow, state, new, old), "plain JAX": jitted(plain, state, new, old)}


def half_frozen():
    """One AdamW step on half the entries. The peer masks the gradient and the update."""
    params, gradient = jax.random.normal(jax.random.key(0), (2, 1024, 1024))
    mask, adamw = np.random.default_rng(0).random(params.shape) < 0.5, optax.adamw(0.01)

    def plain(gradient, state, params):
        updates, state = adamw.update(jnp.where(mask, gradient, 0), state, params)
        return jnp.where(mask, updates, 0), state

    args = gradient, adamw.init(params), params
    return {
        OURS: jitted(jm.train_only(adamw, mask).update, *args),
        "masked update": jitted(plain, *args),
    }


def skewed():
    """A few block rows and columns hold most of the blocks, as after pruning."""
    rng = np.random.default_rng(0)
    share = np.outer(*(rng.permutation(np.arange(1, 65) ** -0.7) for _ in range(2)))
    return jm.BlockPattern.from_block_mask(rng.random((64, 64)) < 0.12 * share / share.mean(), 32)


def uneven():
    rng = np.random.default_rng(0)
    sizes = rng.choice([20, 48, 75, 130], (2, 24))
    return jm.BlockPattern.from_sizes(rng.random((24, 24)) < 0.15, *sizes)


def row(batch, size, block, density, dtype=jnp.float32, build=headline, note=""):
    name = f"`x @ w`, {batch} × {size} × {size}, {density:.0%} of blocks of {block}{note}"
    return Workload(name, functools.partial(build, batch, size, block, density, dtype), TOLERANCE)


def wide(name, build, *args, **options):
    return Workload(name, functools.partial(build, *args, **options), 2e-2, wide=True)


def random(*args):
    return functools.partial(random_pattern, *args)


ON_CPU = jax.default_backend() == "cpu"
# An accelerator's products keep fewer bits by default, and not the same ones in each framework.
TOLERANCE = 1e-4 if ON_CPU else 2e-2
USUAL = random(2048, 64, 0.1)
WORKLOADS = [
    row(256, 4096, 64, 0.1),
    row(256, 4096, 128, 0.1),
    row(256, 2048, 32, 0.1),
    row(256, 4096, 64, 0.1, build=traced_pattern, note=", traced pattern"),
    wide("`x @ d`, traced, 8 × 64², 25% of 8", traced_and_masked, 8, random(64, 8, 0.25)),
    wide("`x @ d`, traced, 1 × 2048², 10% of 64", traced_and_masked, 1, USUAL),
    wide(
        "`x @ d`, traced, 1024 × 384 × 1536, 25% of 32",
        traced_and_masked,
        1024,
        random((384, 1536), 32, 0.25),
    ),
    wide("`x @ d`, traced, 256 × 2048², skewed pattern", traced_and_masked, 256, skewed),
    wide("`sparsify`, two layers, 256 × 2048², 10%", stock_layers),
    wide("`block_norms` and `regrow`, 2048², 10%, value only", regrowth),
    wide("`w @ w`, 2048², 10%, value only", square),
    wide("`w + v`, 2048², 10% each, value only", added),
    wide("`block_norms`, 2048², blocks of 64", group_lasso),
    wide("`prune`, 2048² to 10%, eager value", pruned, lambda w: jm.prune(*w, 64, 0.1), 1, 2048),
    wide(
        "`prune_model`, six of 1024² to 10%, eager value",
        pruned,
        lambda matrices: jm.prune_model(matrices, 64, 0.1, which=True),
        6,
        1024,
    ),
    wide("`repattern` after `prune`, 2048² to 10%, eager value", moved_moments),
    wide("`repattern` after `regrow`, 2048², 10%, value only", cleared_moments),
    wide("`train_only`, AdamW on half of 1024², value only", half_frozen),
    wide("`combine(lazy=True)`, 8 rows of 30,530 × 384", new_tokens),
    wide("`x @ w`, 8 × 64², 25% of blocks of 8", masked, 8, random(64, 8, 0.25)),
    wide("`x @ w`, 64 × 256², 25% of blocks of 16", masked, 64, random(256, 16, 0.25)),
    wide("`x @ w`, 1 × 2048², 10% of blocks of 64", masked, 1, USUAL),
    wide("`x @ w`, 16 × 2048², 10% of blocks of 64", masked, 16, USUAL),
    wide("`x @ w`, 16 × 2048², 50% of blocks of 16", masked, 16, random(2048, 16, 0.5)),
    wide("`x @ w`, 256 × 2048², 90% of blocks of 64", masked, 256, random(2048, 64, 0.9)),
    wide("`x @ w`, 2560 × 2048², 10% of blocks of 64", masked, 2560, USUAL),
    wide(
        "`x @ w`, 250 × 1999 × 3001, 10% of 48 × 40",
        masked,
        250,
        random((1999, 3001), (48, 40), 0.1),
    ),
    wide("`x @ w`, 256 × 1024², 1% of single entries", masked, 256, random(1024, 1, 0.01)),
    wide("`x @ w`, 256 × 2048², skewed pattern", masked, 256, skewed),
    wide("`x @ w`, 256 rows, 16 block shapes", masked, 256, uneven),
    wide(
        "`x @ w`, 256 × 2048², `subdiagonal`",
        masked,
        256,
        lambda: jm.BlockPattern.subdiagonal(800, 1248),
    ),
    wide("`x @ w`, 256 × 2048², 10%, bfloat16", masked, 256, USUAL, jnp.bfloat16),
    wide("`x @ w`, 256 × 2048², 10%, float64", in_float64, masked, 256, USUAL),
    wide("`w @ x`, 2048² × 256, 10%", masked, 256, USUAL, product=lambda x, w: w @ x.T),
    wide(
        "`x @ w`, `vmap` over 256 vectors, 10%",
        masked,
        256,
        USUAL,
        product=jax.vmap(operator.matmul, (0, None)),
    ),
    wide("`x @ w`, 32 × 512², 10% of blocks of 32, eager value", called, 32, random(512, 32, 0.1)),
    wide("`partition`, AdamW on 10 rows of 20,000 × 256", ten_rows),
]
if not ON_CPU:
    WORKLOADS += [
        row(4096, 8192, 128, 0.1, jnp.bfloat16, note=", bfloat16"),
        row(4096, 8192, 128, 0.1, jnp.bfloat16, forward_only, ", bfloat16, value only"),
    ]
