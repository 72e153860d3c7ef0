"""Fills a user's extension with its operators, when it is imported."""

import pickle
from types import ModuleType
from typing import Any

from ..api.operators import Operator
from ..runtime import programs


class BuiltOperator(Operator):
    def with_shape(self, shape: Any) -> Operator:
        """This operator with another output shape, given as `phg.operator` takes it."""
        source, settings, _, relax, channel_axis, name, images = self.made_from
        return Operator(source, settings, shape, relax, channel_axis, name, images)


def populate(module: ModuleType, data: bytes) -> None:
    """`data` was pickled into the extension by its build, and is as trusted as its machine code."""
    try:
        entries = [
            (BuiltOperator(source, relax=relax, images=images), documentation)
            for source, relax, images, documentation in pickle.loads(data)
        ]
    except Exception as error:
        message = f"{module.__name__} was built with another version of pyhalgrad; build it again"
        raise ImportError(message, name=module.__name__) from error
    for operator, documentation in entries:
        operator.__doc__ = documentation
        setattr(module, operator.name, operator)
    vars(module)["__all__"] = [operator.name for operator, _ in entries]
    programs.add_prebuilt(str(module.__file__))
