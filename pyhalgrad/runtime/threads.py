"""How many threads kernels use."""

import operator

from ..target import available_cpus

_MOST = 256  # Halide's thread pool holds no more
_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Use `count` threads from now on; with None, one for each CPU that the process may use.

    Results are the same, bit for bit, for any count.
    """
    global _chosen
    if count is not None and not 1 <= operator.index(count) <= _MOST:
        raise ValueError(f"`count` must be from 1 to {_MOST}, or None, not {count}")
    _chosen = count


def get_num_threads() -> int:
    return _chosen or min(available_cpus(), _MOST)
