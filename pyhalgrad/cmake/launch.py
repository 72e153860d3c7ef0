"""Runs the build steps with the copy of pyhalgrad that holds this file."""

import sys
from importlib.machinery import PathFinder
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[2])
    sys.meta_path.insert(0, PathFinder)  # An editable install's finder would otherwise go first.
    from pyhalgrad.building.steps import main

    main()
