"""Arguments and results nested in tuples and dicts."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from .values import Traced

Path = tuple[Hashable, ...]
_CONTAINERS = (dict, tuple, list, type(None))


def _children(tree: Any) -> Iterable[tuple[Hashable, Any]] | None:
    """A list of numbers is an array; a list of arrays is a container."""
    if not isinstance(tree, _CONTAINERS):
        return None
    if isinstance(tree, dict):
        return tree.items()
    if isinstance(tree, list) and not any(
        isinstance(x, Traced | tuple | dict) or getattr(x, "ndim", 0) for x in tree
    ):
        return None
    return () if tree is None else enumerate(tree)


def paths(tree: Any, path: Path = ()) -> list[tuple[Path, Any]]:
    """Each leaf, with the keys that lead to it."""
    children = _children(tree)
    if children is None:
        return [(path, tree)]
    return [found for key, child in children for found in paths(child, (*path, key))]


def leaves(tree: Any) -> list[Any]:
    children = _children(tree)
    return [tree] if children is None else [x for _, child in children for x in leaves(child)]


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    children = _children(tree)
    if children is None or tree is None:
        return None if tree is None else change(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(change, child) for key, child in children}
    items = [map_leaves(change, child) for child in tree]
    return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)


def with_leaves(tree: Any, values: Iterable[Any]) -> Any:
    remaining = iter(values)
    if not isinstance(tree, _CONTAINERS):
        return next(remaining)
    return map_leaves(lambda _: next(remaining), tree)


def leaves_like(model: Any, tree: Any, name: str) -> list[Any]:
    """What `tree` holds where `model` has its leaves."""
    children = _children(model)
    if children is None or model is None:
        return [] if model is None else [tree]
    kind: Any = dict if isinstance(model, dict) else (tuple, list)
    if (
        not isinstance(tree, kind)
        or len(tree) != len(model)
        or (kind is dict and tree.keys() != model.keys())
    ):
        expected = f"a dict of {list(model)}" if kind is dict else f"a tuple of {len(model)}"
        raise ValueError(f"{name} must be {expected}, to match what it belongs to")
    return [leaf for key, child in children for leaf in leaves_like(child, tree[key], name)]
