"""The Gram matrix of many rows, without a second copy of them."""

from jaxmask._ops.gram.rule import gram, gram_of, map_rows

__all__ = ["gram", "gram_of", "map_rows"]
