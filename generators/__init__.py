"""The built-in operators: one Halide algorithm per file, with no schedule and no gradient."""
