"""Arguments and results nested in tuples and dicts."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from .values import Traced


def _children(tree: Any) -> Iterable[tuple[Hashable, Any]] | None:
    """A list of numbers is an array; a list of arrays is a container."""
    if isinstance(tree, dict):
        return tree.items()
    is_container = isinstance(tree, tuple) or (
        isinstance(tree, list)
        and any(isinstance(x, Traced | tuple | dict) or getattr(x, "ndim", 0) for x in tree)
    )
    return enumerate(tree) if is_container else () if tree is None else None


def paths(tree: Any, path: tuple[Hashable, ...] = ()) -> Iterator[tuple[tuple[Hashable, ...], Any]]:
    """Each leaf, with the keys that lead to it."""
    children = _children(tree)
    if children is None:
        yield path, tree
    for key, child in children or ():
        yield from paths(child, (*path, key))


def leaves(tree: Any) -> list[Any]:
    return [leaf for _, leaf in paths(tree)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    children = _children(tree)
    if children is None or tree is None:
        return None if tree is None else change(tree)
    items = {key: map_leaves(change, child) for key, child in children}
    if isinstance(tree, dict):
        return items
    return type(tree)(*items.values()) if hasattr(tree, "_fields") else type(tree)(items.values())


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_like(model: Any, tree: Any, name: str) -> list[Any]:
    """What `tree` holds where `model` has its leaves."""
    children = _children(model)
    if children is None or model is None:
        return [] if model is None else [tree]
    kind = dict if isinstance(model, dict) else (tuple, list)
    if (
        not isinstance(tree, kind)
        or len(tree) != len(model)
        or (kind is dict and tree.keys() != model.keys())
    ):
        expected = f"a dict of {list(model)}" if kind is dict else f"a tuple of {len(model)}"
        raise ValueError(f"{name} must be {expected}, to match what it belongs to")
    return [leaf for key, child in children for leaf in leaves_like(child, tree[key], name)]
