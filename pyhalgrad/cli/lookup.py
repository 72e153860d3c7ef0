"""What FILTER stands for: a built-in filter, or a generator in the user's file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyhalgrad import filters
from pyhalgrad.api.operators import Operator, Parameter, operator
from pyhalgrad.frontend import generators
from pyhalgrad.tracing.templates import Template

from .terminal import unknown


@dataclass(frozen=True)
class Filter:
    operator: Operator
    output_type: np.dtype = field(default=np.dtype(np.float32))
    # Plain GeneratorParams, which are given when the operator is made and not when it is called.
    generator_params: Mapping[str, Parameter] = field(default_factory=dict)
    _by_images: dict[tuple[str, ...], Operator] = field(default_factory=dict)

    @property
    def parameters(self) -> dict[str, Parameter]:
        return {**self.operator.parameters, **self.generator_params}

    @property
    def generator(self) -> Any:
        return self.operator.made_from[0]

    def with_images(self, names: tuple[str, ...]) -> Operator:
        """The operator, told which of its inputs are images unless it declares that itself."""
        if self.operator.is_filter:
            return self.operator
        if names not in self._by_images:
            self._by_images[names] = Operator(*self.operator.made_from[:-1], images=names)
        return self._by_images[names]

    def template(self, values: Mapping[str, Any]) -> Template:
        """The pipeline's IR, for the options among `values`."""
        options = (key for key, p in self.operator.parameters.items() if p.kind == "option")
        return self.operator.variant(tuple((key, values[key]) for key in options))[1]

    def declared(self, name: str, fact: str) -> Any:
        """What the generator states about an input, such as "shape"; None if it does not."""
        return getattr(self.operator.declared.get(name), fact, None)


def generators_in(script: str) -> dict[str, type]:
    with open(script, "rb"):  # So that an error has the path as the user wrote it.
        found = generators.load_generators(script)
    if not found:
        raise ValueError(f"{script} defines no @hl.generator class")
    return found


def find(spec: str, relax: bool = False, values: Mapping[str, Any] | None = None) -> Filter:
    """Those of `values` that are the generator's own GeneratorParams are compiled in."""
    script, _, name = (spec, "", "") if spec.endswith(".py") else spec.rpartition(":")
    if not script:
        if name.endswith(".json"):
            raise ValueError(f"FILTER must name a filter; give {name} as --params FILE")
        if name not in filters.__all__:
            raise unknown("there is no filter", name, filters.__all__, "see `pyhalgrad list`")
        return Filter(getattr(filters, name))
    available = generators_in(script)
    if name not in available:
        raise unknown(f"{script} has no generator", name, available)
    generator = available[name]
    plain = {
        key: Parameter("option", default=default)
        for key, declared in generators.declarations(generator).items()
        if isinstance(default := getattr(declared, "_value", None), int | float | str)
        and not hasattr(declared, "choices")
    }
    settings = {key: value for key, value in (values or {}).items() if key in plain}
    output = generators.from_generator(generator, settings).outputs[0]
    made = operator(generator, channel_axis=-1, relax=relax, **settings)
    return Filter(made, output.types[0].dtype, plain)
