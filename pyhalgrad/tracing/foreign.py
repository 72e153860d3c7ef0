"""The way up to pyhalgrad.frameworks, which lies above tracing and so cannot be imported from it.

That package is loaded with pyhalgrad, and puts itself here. Its docstring lists what it offers.
"""

from typing import Any

frameworks: Any = None
