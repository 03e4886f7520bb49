"""Masked losses, diversity metrics, sparse parameters and soft argmin for JAX."""

from jaxmask._core.derivatives import with_jvp
from jaxmask._diversity.coding import coding_rate
from jaxmask._diversity.dpp import dpp_diversity, log_dpp_diversity
from jaxmask._diversity.gram_sum import GramSum
from jaxmask._diversity.kernels import CosineKernel, ExponentialKernel, InverseKernel, Kernel
from jaxmask._diversity.likelihood import dpp_log_prob, dpp_marginals
from jaxmask._diversity.pairwise import pairwise_distances
from jaxmask._diversity.sampling import sample_dpp
from jaxmask._diversity.selection import select_diverse
from jaxmask._diversity.vendi import vendi_score
from jaxmask._information.loss import rate_distortion_loss
from jaxmask._information.measures import expected_distortion, mutual_information
from jaxmask._information.solver import RateDistortion, solve_rate_distortion
from jaxmask._losses.accumulation import accumulate
from jaxmask._losses.contrastive import contrastive_loss
from jaxmask._losses.info_nce import info_nce_loss
from jaxmask._losses.masking import masked_loss
from jaxmask._losses.means import masked_mean, nonzero_mean, soft_count_nonzero, soft_nonzero_mean
from jaxmask._losses.tokens import cross_entropy, linear_cross_entropy
from jaxmask._losses.triplets import count_triplets, triplet_loss
from jaxmask._ops.distances import Metric
from jaxmask._softarg.soft_argmin import soft_argmax, soft_argmin
from jaxmask._sparse.base import is_sparse, sparse_matmul
from jaxmask._sparse.checkpoints import patterns_of, with_patterns
from jaxmask._sparse.dynamic import DynamicBlockSparse
from jaxmask._sparse.matrix import BlockSparse
from jaxmask._sparse.moments import repattern
from jaxmask._sparse.norms import block_norms
from jaxmask._sparse.partition import combine, partition
from jaxmask._sparse.pattern import BlockPattern
from jaxmask._sparse.pruning import prune, prune_model
from jaxmask._sparse.regrowth import regrow
from jaxmask._sparse.sparsify import sparsify
from jaxmask._sparse.train_only import train_only

__all__ = [
    "BlockPattern",
    "BlockSparse",
    "CosineKernel",
    "DynamicBlockSparse",
    "ExponentialKernel",
    "GramSum",
    "InverseKernel",
    "Kernel",
    "Metric",
    "RateDistortion",
    "accumulate",
    "block_norms",
    "coding_rate",
    "combine",
    "contrastive_loss",
    "count_triplets",
    "cross_entropy",
    "dpp_diversity",
    "dpp_log_prob",
    "dpp_marginals",
    "expected_distortion",
    "info_nce_loss",
    "is_sparse",
    "linear_cross_entropy",
    "log_dpp_diversity",
    "masked_loss",
    "masked_mean",
    "mutual_information",
    "nonzero_mean",
    "pairwise_distances",
    "partition",
    "patterns_of",
    "prune",
    "prune_model",
    "rate_distortion_loss",
    "regrow",
    "repattern",
    "sample_dpp",
    "select_diverse",
    "soft_argmax",
    "soft_argmin",
    "soft_count_nonzero",
    "soft_nonzero_mean",
    "solve_rate_distortion",
    "sparse_matmul",
    "sparsify",
    "train_only",
    "triplet_loss",
    "vendi_score",
    "with_jvp",
    "with_patterns",
]
