"""Taking some leaves out of a pytree, and putting them back."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax

T = TypeVar("T")


def split_leaves(
    tree: T, wanted: Callable[[Any], bool]
) -> tuple[list[Any], Callable[[Iterable[Any]], T]]:
    """The wanted leaves, and a function that rebuilds the tree around replacements for them."""
    leaves, structure = jax.tree.flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if wanted(leaf)]

    def rebuild(replacements: Iterable[Any]) -> T:
        new = dict(zip(places, replacements, strict=True))
        return structure.unflatten(new.get(place, leaf) for place, leaf in enumerate(leaves))

    return [leaves[place] for place in places], rebuild
