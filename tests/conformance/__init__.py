"""Small Halide pipelines whose derivatives are easy to get wrong, through the public interface.

The cases are in several files so that pytest's workers can share them out.
"""
