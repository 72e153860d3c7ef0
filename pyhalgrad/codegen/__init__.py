"""A plan to Halide and C, and those to machine code. Nothing here decides anything."""
