"""The compiler's intermediate form: immutable, interned expressions and Funcs."""

from . import expr  # noqa: F401  (It must load first: its operators and the simplifier need each other.)
