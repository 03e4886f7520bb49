"""Soft argmin and soft argmax."""

from jaxmask._softarg.soft_argmin import soft_argmax, soft_argmin

__all__ = ["soft_argmax", "soft_argmin"]
