"""Scheduling: from a program and a machine to a plan, which is plain data."""
