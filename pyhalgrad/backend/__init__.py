"""Everything that touches Halide: reading pipelines, emitting kernels, compiling and linking."""
