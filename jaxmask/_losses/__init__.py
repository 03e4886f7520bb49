"""Nonzero-mean and masked losses."""

from jaxmask._losses.means import masked_mean, nonzero_mean, soft_count_nonzero, soft_nonzero_mean

__all__ = ["masked_mean", "nonzero_mean", "soft_count_nonzero", "soft_nonzero_mean"]
