"""Halide pipelines to IR."""
