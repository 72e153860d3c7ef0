"""Operators, transforms, and the tools that check, explain and time them."""
