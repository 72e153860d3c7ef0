"""Differentiation: forward mode, and reverse mode as its transpose."""
