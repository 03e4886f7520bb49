"""Determinantal diversity."""

from jaxmask._diversity.coding import coding_rate
from jaxmask._diversity.dpp import dpp_diversity, log_dpp_diversity
from jaxmask._diversity.kernels import CosineKernel, ExponentialKernel, InverseKernel
from jaxmask._diversity.pairwise import pairwise_distances
from jaxmask._diversity.selection import select_diverse
from jaxmask._diversity.vendi import vendi_score

__all__ = [
    "CosineKernel",
    "ExponentialKernel",
    "InverseKernel",
    "coding_rate",
    "dpp_diversity",
    "log_dpp_diversity",
    "pairwise_distances",
    "select_diverse",
    "vendi_score",
]
