"""Compare our results with those that ADBench publishes: python -m apps.adbench FOLDER

FOLDER holds ADBench's test inputs and, in expected.json, their results.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from . import bundle, gmm, hand, lstm

TOLERANCE = 1e-8
OBJECTIVES = ("gmm", "ba", "hand", "lstm")


def results(objective: str, folder: Path) -> dict[str, list[np.ndarray]]:
    """Under each of expected.json's keys, the arrays that make it up when laid end to end."""
    if objective == "ba":
        errors, penalties, *blocks = bundle.differentiate(bundle.read(folder / "ba/test.txt"))
        return {"reproj_err": [errors], "weight_err": [penalties], "J_values": blocks}
    if objective == "hand":
        found: dict[str, list[np.ndarray]] = {}
        for kind, name in (("simple", "test.txt"), ("complicated", "hand_complicated.txt")):
            problem = hand.read(folder / "hand" / name, complicated=kind == "complicated")
            distances, jacobian = hand.differentiate(problem)
            found |= {f"{kind}_objective": [distances], f"{kind}_jacobian": [jacobian]}
        return found
    if objective == "gmm":
        value, *gradients = gmm.differentiate(gmm.read(folder / "gmm/test.txt"))
    else:
        value, *gradients = lstm.differentiate(lstm.read(folder / "lstm/lstm_l2_c1024.txt"))
    return {"objective": [value], "gradient": gradients}


def differences(objective: str, folder: Path) -> dict[str, float]:
    """The largest absolute difference from each of an objective's published results."""
    expected = json.loads((folder / "expected.json").read_text())[objective]
    ours = results(objective, folder)
    return {
        key: float(np.abs(np.concatenate(ours[key], axis=None) - np.ravel(published)).max())
        for key, published in expected.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    if not (folder / "expected.json").is_file():
        parser.error(f"{folder} has no expected.json")
    passed = True
    for objective in OBJECTIVES:
        for key, difference in differences(objective, folder).items():
            print(f"{objective:5} {key:22} largest difference {difference:.1e}", flush=True)
            passed &= difference <= TOLERANCE
    if not passed:
        raise SystemExit(f"some results differ by more than {TOLERANCE}")


if __name__ == "__main__":
    main()
