"""Nonzero-mean and masked losses."""

from jaxmask._losses.accumulation import accumulate
from jaxmask._losses.contrastive import contrastive_loss
from jaxmask._losses.masking import masked_loss
from jaxmask._losses.means import masked_mean, nonzero_mean, soft_count_nonzero, soft_nonzero_mean
from jaxmask._losses.tokens import cross_entropy
from jaxmask._losses.triplets import count_triplets, triplet_loss

__all__ = [
    "accumulate",
    "contrastive_loss",
    "count_triplets",
    "cross_entropy",
    "masked_loss",
    "masked_mean",
    "nonzero_mean",
    "soft_count_nonzero",
    "soft_nonzero_mean",
    "triplet_loss",
]
