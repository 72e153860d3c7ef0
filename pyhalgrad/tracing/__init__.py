"""Tracing: a Python function becomes a graph, and the graph a compiled program."""

from . import values  # noqa: F401  (It must load first: its methods and the operations need each other.)
from .arrays import as_real

__all__ = ["as_real"]
