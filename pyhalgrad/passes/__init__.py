"""Rewrites of IR to IR. compile.py lists them in order."""
