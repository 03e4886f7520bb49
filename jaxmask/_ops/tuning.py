"""The sizes at which schedules change, for each platform. None of them changes a result."""

from typing import NamedTuple


class RouteCost(NamedTuple):
    """What a route of the product spends beside its arithmetic, in dense multiply-adds."""

    per_weight: float
    per_input: float
    per_call: float


class ProductCosts(NamedTuple):
    """The size of a loop's steps in the block-sparse product, and the cost of each route."""

    step_bytes: int
    min_steps: int
    matrix: RouteCost
    tile: RouteCost
    line: RouteCost


class PairSlab(NamedTuple):
    """A slab has `pairs`, or `min_anchors` rows. A batch of up to `whole` pairs is not cut."""

    whole: int
    pairs: int
    min_anchors: int


class TripletPasses(NamedTuple):
    """How many positives a pass compares, and the class size above which sorting is faster."""

    first: int
    later: int
    sort_above: int


class CPU:
    """Each is the fastest power of two in the wide sweep, on two Zen 5 cores, unless it says."""

    # A running sum drifts with its length, so long axes are summed in runs of this many entries.
    RUN = 1024
    # The longest loop that LLVM still unrolls when it holds an exponential.
    UNROLL = 8
    # The floats in one vector register.
    LANES = 8
    # So few entries are reduced sooner than another loop starts.
    TINY_REDUCTION = 1024
    # So few terms stay in cache, and are summed sooner than a loop starts.
    FEW_TERMS = 2**15
    # Up to this many features, or differences in all, direct distances beat the Gram formula.
    FEW_FEATURES = 8
    FEW_DIFFERENCES = 2**13
    # Direct differences in this many features cost as much as finding one pair in each row.
    FEATURES_PER_PASS = 16
    # From this many features, they fill a vector register better than the points do.
    WIDE_POINT = 32
    # Rows of fewer classes vectorise too poorly to be worth writing their exponentials out.
    WIDE_SOFTMAX = 32
    # A slab of this many entries stays in cache from its scaling to its matmul.
    GRAM_SLAB = 2**18
    # A slab of this many pairs stays in cache from pass to pass.
    PAIR_SLAB = PairSlab(whole=2**22, pairs=2**20, min_anchors=256)
    # The first pass over a slab serves small classes. In the others, arithmetic is the bound.
    TRIPLET_PASSES = TripletPasses(first=4, later=12, sort_above=4096)
    # So few triplets are formed sooner than the classes are found.
    FEW_TRIPLETS = 2**15
    # LAPACK factors matrices up to this size, and the recursion is unrolled for this many levels.
    CHOLESKY_LEAF = 64
    UNROLLED_LEVELS = 2
    # Up to this k, finding the best entries one by one beats `lax.top_k`.
    FEW_BEST = 32
    # Up to this many samples, a determinant in float64 costs no more than trying float32 first.
    SMALL_SET = 32
    # In each round of `select_diverse`, so many candidates compete for up to so many picks.
    CANDIDATES = 2048
    PICKS_PER_ROUND = 16
    # Fitted to the times of all three routes over batches, block sizes and densities. Steps stay in
    # cache. XLA inlines a loop of one step, and then fuses a transpose into every gather.
    PRODUCT = ProductCosts(
        step_bytes=2**22,
        min_steps=2,
        matrix=RouteCost(50, 0, 0),
        tile=RouteCost(16, 80, 5e5),
        line=RouteCost(110, 32, 4e6),
    )


class Accelerator:
    """Estimates, from the ratio of arithmetic to bandwidth. None has been timed on a device."""

    # `lax.top_k` also needs its axis last, and gathers a sharded batch.
    FEW_BEST = 8
    # A slab's kernels take several times as long as their launches, and hold 128 MiB each.
    PAIR_SLAB = PairSlab(whole=2**25, pairs=2**25, min_anchors=128)
    # Each later pass waits for the host. A sort moves about as much as sixteen of them.
    TRIPLET_PASSES = TripletPasses(first=8, later=16, sort_above=256)
    # A few large batched products.
    PRODUCT = ProductCosts(
        step_bytes=2**28,
        min_steps=1,
        matrix=RouteCost(256, 0, 0),
        tile=RouteCost(128, 768, 5e8),
        line=RouteCost(384, 256, 2e9),
    )
