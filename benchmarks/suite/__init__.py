"""The parts of `run.py`: problems, the oracle, the contenders, timing and reports."""
