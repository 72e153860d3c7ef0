"""Hold a case's float32 output, two-phase vjp and jvp against a reference.

The reference never touches pyhalgrad: it is central differences of the same pipeline, defined in
float64 and run by Halide's own JIT.
"""

import numpy as np

import pyhalgrad as phg

from .cases import Inputs, cropped

TOLERANCE = 2e-5  # relative to the largest right value


def reference(build, bits):
    """The output, a cotangent for it, and each float input's gradient."""
    c = Inputs(bits)
    func, extents = build(c)
    kernel, shape = cropped(func).compile_to_callable(c.handles), extents[::-1]

    def run(**changed):
        output = np.empty(shape, f"float{func.type().bits()}")
        kernel(*(c.values | changed).values(), output)
        return output

    weights = np.ones(shape) if c.ones else np.random.default_rng(2).uniform(0.5, 1.5, shape)
    weights = weights.astype(np.float32)
    if c.want:
        return run(), weights, {name: np.array(g, float) for name, g in c.want.items()}

    def slope(name, direction, step):
        up, down = (run(**{name: c.values[name] + s * direction}) for s in (step, -step))
        return ((up - down) * weights).sum() / (2 * step)

    gradients = {}
    for name, value in c.values.items():
        if isinstance(value, float):  # This step survives rounding to float32.
            gradients[name] = np.array(slope(name, 1.0, 2.0**-12))
        elif isinstance(value, np.ndarray):
            basis = np.eye(value.size).reshape(-1, *value.shape)
            gradients[name] = np.reshape([slope(name, e, 1e-7) for e in basis], value.shape)
    return run(), weights, gradients


def check(build, reference_bits=64, tolerance=TOLERANCE):
    def expect(what, found, wanted, scale=None):
        assert np.shape(found) == np.shape(wanted), f"{what} has shape {np.shape(found)}"
        error = np.abs(np.asarray(found, float) - wanted).max()
        scale = np.abs(wanted).max() if scale is None else scale
        assert error <= tolerance * scale + 1e-6, f"{what} is off by {error:.3g} of {scale:.3g}"

    output, weights, gradients = reference(build, reference_bits)
    c = Inputs(32)
    func, extents = build(c)
    operator = phg.operator(cropped(func), inputs=c.handles, shape=extents[::-1])
    primals = tuple(c.values[name] for name in gradients)

    def f(*values):
        return operator(*(c.values | dict(zip(gradients, values, strict=True))).values())

    value, pullback = phg.vjp(f, *primals)
    expect("the output", value, output)
    for (name, wanted), found in zip(gradients.items(), pullback(weights), strict=True):
        expect(f"the gradient of {name}", found, wanted)

    rng = np.random.default_rng(3)
    tangents = tuple(rng.uniform(0.5, 1.5, np.shape(p)).astype(np.float32) for p in primals)
    pairs = zip(gradients.values(), tangents, strict=True)
    terms = np.concatenate([(gradient * tangent).ravel() for gradient, tangent in pairs])
    tangent = phg.jvp(f, primals, tangents)[1]
    expect("the tangent", (tangent * weights).sum(), terms.sum(), np.abs(terms).sum())
