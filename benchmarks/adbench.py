"""Time ADBench's objectives with their derivatives: python -m benchmarks.adbench FOLDER

FOLDER holds ADBench's inputs. All work is in float64, and each peer's results are checked against
ours before it is timed.
"""

import argparse
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from apps.adbench import bundle, gmm, hand, lstm

from . import adbench_peers as peers
from .suite.measure import median_ms

PEERS = ("torch", "jax.jit")


def hand_problem(folder: Path, count: int = 1000) -> hand.Problem:
    """The "complicated" test input, with `count` random points on its model in place of its two."""
    problem = hand.read(folder / "hand/hand_complicated.txt", complicated=True)
    triangles = np.loadtxt(folder / "hand/model/triangles.txt", np.int32, delimiter=":")
    rng = np.random.default_rng(0)
    return problem._replace(
        shares=rng.random((count, 2)) / 2,
        corners=rng.choice(triangles, count),
        points=rng.normal(size=(count, 3)),
    )


# How to get each objective's problem from the folder, our function, and the peers'.
CASES: dict[str, tuple[Callable[..., Any], ...]] = {
    "gmm": (
        lambda folder: gmm.read(folder / "gmm/1k/gmm_d10_K25.txt"),
        gmm.differentiate,
        peers.prepare_gmm,
    ),
    "ba": (
        lambda folder: bundle.read(folder / "ba/ba1_n49_m7776_p31843.txt"),
        bundle.differentiate,
        peers.prepare_bundle,
    ),
    "hand": (hand_problem, hand.differentiate, peers.prepare_hand),
    "lstm": (
        lambda folder: lstm.read(folder / "lstm/lstm_l2_c1024.txt"),
        lstm.differentiate,
        peers.prepare_lstm,
    ),
}


def peer_call(peer: str, prepare: Callable[..., Any], problem: Any) -> Callable[[], Sequence[Any]]:
    framework = peers.in_jax() if peer == "jax.jit" else peers.in_torch()
    run, arrays = prepare(framework, problem)
    args = [framework.xp.asarray(array) for array in arrays]
    if peer == "jax.jit":
        jitted = framework.func.jit(run)
        return lambda: framework.func.block_until_ready(jitted(*args))
    return lambda: run(*args)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--objectives", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS)
    args = parser.parse_args()
    for name in args.objectives:
        load, differentiate, prepare = CASES[name]
        problem = load(args.folder)
        ours = differentiate(problem)
        calls = {}
        for peer in args.peers:
            calls[peer] = peer_call(peer, prepare, problem)
            for theirs, expected in zip(calls[peer](), ours, strict=True):
                np.testing.assert_allclose(np.asarray(theirs), expected, rtol=1e-8, atol=1e-8)
        our_ms = median_ms(functools.partial(differentiate, problem), 1.0)
        row = f"{name:5} pyhalgrad {our_ms:8.2f} ms"
        for peer, call in calls.items():
            ms = median_ms(call, 1.0)
            row += f" | {peer} {ms:8.2f} ms ({ms / our_ms:.2f}x)"
        print(row, flush=True)


if __name__ == "__main__":
    main()
