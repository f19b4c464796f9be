"""Nested lists, tuples and dicts, taken apart and put together again."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

# A leaf is None. A container is (type, keys or None, the structures of its items).
Structure = Any
NOTHING: Structure = (type(None), None, ())  # None, where it is taken for an empty container
_CONTAINERS = (dict, list, tuple)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a dict or of any other collection, each with its key or position."""
    return container.items() if isinstance(container, dict) else enumerate(container)


def paths(structure: Structure, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, ...]]:
    """The keys, field names and positions that lead to each leaf."""
    if structure is None:
        yield path
        return
    kind, keys, parts = structure
    for key, part in zip(keys or getattr(kind, "_fields", range(len(parts))), parts, strict=True):
        yield from paths(part, (*path, key))


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """The leaves in order, and a hashable description of what holds them."""
    if not isinstance(tree, _CONTAINERS):
        return [tree], None
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves)


def flatten_present(tree: Any) -> tuple[list[Any], Structure]:
    """The same, but None is no leaf: it holds nothing."""
    leaves: list[Any] = []
    return leaves, _flatten(tree, leaves, True)


def _flatten(tree: Any, leaves: list[Any], skip_none: bool = False) -> Structure:
    kind = type(tree)
    if skip_none and tree is None:
        return NOTHING
    if kind is dict or kind is OrderedDict:
        return kind, tuple(tree), tuple([_flatten(item, leaves, skip_none) for item in tree.values()])
    if kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(tree, "_fields")):
        return kind, None, tuple([_flatten(item, leaves, skip_none) for item in tree])
    leaves.append(tree)
    return None


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return next(iter(leaves)) if structure is None else _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if structure is NOTHING:
        return None
    kind, keys, parts = structure
    items = [_build(part, leaves) for part in parts]
    if keys is not None:
        return kind(zip(keys, items, strict=True))
    return kind(items) if kind is list or kind is tuple else kind(*items)


def flatten_like(structure: Structure, tree: Any) -> list[Any]:
    """The parts of `tree` that stand where `structure` has leaves. Dicts are matched by key."""
    if structure is None:
        return [tree]
    if structure is NOTHING and tree is None:
        return []
    _, keys, parts = structure
    if keys is None and isinstance(tree, list | tuple) and len(tree) == len(parts):
        items = list(tree)
    elif keys is not None and isinstance(tree, dict) and tree.keys() == set(keys):
        items = [tree[key] for key in keys]
    else:
        wanted = f"a sequence of {len(parts)}" if keys is None else f"a dict with the keys {list(keys)}"
        raise ValueError(f"Expected {wanted}, to match the structure of the values, and got {tree!r:.80}.")
    return [leaf for part, item in zip(parts, items, strict=True) for leaf in flatten_like(part, item)]


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, [function(leaf) for leaf in leaves])
