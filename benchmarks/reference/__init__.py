"""The seven reference operators, defined without pyhalgrad, and inputs for them.

`in_torch` in float64 is the oracle of the tests and the benchmark. In float32, it and `in_jax` are
the benchmark's peers.
"""
