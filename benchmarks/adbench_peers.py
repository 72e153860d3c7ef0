"""ADBench's objectives in PyTorch and JAX, with the results that apps/adbench gives.

Each objective is written once, on whole arrays, for a namespace `xp` that is torch or jax.numpy.
Each `prepare` function turns a problem into a function to compile and its arguments.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from apps.adbench import bundle, gmm, hand, lstm

Array = Any
Prepared = tuple[Callable[..., tuple[Array, ...]], tuple[np.ndarray, ...]]


@dataclass(frozen=True)
class Framework:
    xp: Any
    func: Any  # What holds jacfwd, jacrev and vmap.
    value_and_grad: Callable[..., Any]
    scan: Callable[..., Any]
    logsumexp: Callable[..., Array]
    sigmoid: Callable[..., Array]


def in_torch() -> Framework:
    import torch

    def value_and_grad(f: Callable[..., Array], argnums: tuple[int, ...]) -> Callable[..., Any]:
        return lambda *args: torch.func.grad_and_value(f, argnums)(*args)[::-1]

    def scan(step: Callable[..., Any], carry: Any, items: Array) -> tuple[Any, Array]:
        outputs = []
        for item in items:
            carry, output = step(carry, item)
            outputs.append(output)
        return carry, torch.stack(outputs)

    return Framework(torch, torch.func, value_and_grad, scan, torch.logsumexp, torch.sigmoid)


def in_jax() -> Framework:
    import jax

    jax.config.update("jax_enable_x64", True)
    return Framework(
        jax.numpy, jax, jax.value_and_grad, jax.lax.scan, jax.nn.logsumexp, jax.nn.sigmoid
    )


def prepare_gmm(f: Framework, problem: gmm.Problem) -> Prepared:
    xp, (n, d), constant = f.xp, problem.points.shape, gmm.constant(problem)
    slots = np.diag(np.arange(d))
    slots.T[np.triu_indices(d, 1)] = np.arange(d, problem.factors.shape[1])
    index, diagonal, below = map(xp.asarray, (slots, np.eye(d), np.tri(d, k=-1)))

    def objective(log_weights: Array, means: Array, factors: Array, points: Array) -> Array:
        q = factors[:, index] * below + xp.exp(factors[:, :d, None]) * diagonal
        log_det = factors[:, :d].sum(1)
        white = q @ (points.T - means[:, :, None])
        joint = (log_weights + log_det)[:, None] - (white * white).sum(1) / 2
        prior = problem.gamma**2 / 2 * (q * q).sum() - problem.freedom * log_det.sum()
        return f.logsumexp(joint, 0).sum() - n * f.logsumexp(log_weights, 0) + prior + constant

    def run(*args: Array) -> tuple[Array, ...]:
        value, gradients = f.value_and_grad(objective, (0, 1, 2))(*args)
        return value, *gradients

    return run, problem[:4]


def _rotate(xp: Any, turn: Array, points: Array) -> Array:
    angle = xp.sqrt((turn * turn).sum())
    axis = turn / angle
    x, y, z = (points[..., i] for i in range(3))
    cross = [axis[1] * z - axis[2] * y, axis[2] * x - axis[0] * z, axis[0] * y - axis[1] * x]
    along = (points * axis).sum(-1)[..., None] * axis
    return along + (points - along) * xp.cos(angle) + xp.stack(cross, -1) * xp.sin(angle)


def prepare_bundle(f: Framework, problem: bundle.Problem) -> Prepared:
    xp = f.xp

    def error(camera: Array, point: Array, weight: Array, feature: Array) -> tuple[Array, Array]:
        seen = _rotate(xp, camera[:3], point - camera[3:6])
        flat = seen[:2] / seen[2]
        radius2 = (flat * flat).sum()
        zoom = camera[6] * (1 + radius2 * (camera[9] + radius2 * camera[10]))
        value = weight * (zoom * flat + camera[7:9] - feature)
        return value, value

    def run(*args: Array) -> tuple[Array, ...]:
        cameras, points, weights, features, camera_of, point_of = args
        blocks, errors = f.func.vmap(f.func.jacrev(error, (0, 1, 2), has_aux=True))(
            cameras[camera_of], points[point_of], weights, features
        )
        jacobian = xp.concatenate([blocks[0], blocks[1], blocks[2][..., None]], 2)
        return errors, 1 - weights * weights, jacobian, -2 * weights

    return run, problem


def prepare_hand(f: Framework, problem: hand.Problem) -> Prepared:
    xp, parents = f.xp, problem.model.parents.tolist()
    relative, inverse, positions, weights = map(xp.asarray, problem.model[1:])
    picks = np.zeros((2, len(parents), len(problem.pose)))  # Each bone's angle about z and about x.
    for finger in range(hand.FINGERS):
        bone, angle = 2 + 4 * finger, 6 + 4 * finger
        picks[[1, 0, 1, 1], bone + np.array([0, 0, 1, 2]), angle + np.arange(4)] = 1
    skews = np.zeros((2, 1, 4, 4))
    skews[0, 0, 1, 0] = skews[1, 0, 2, 1] = 1
    pick, skew, eye = map(xp.asarray, (picks, skews - skews.swapaxes(2, 3), np.eye(4)))

    def corners_at(pose: Array, corners: Array) -> Array:
        angles = (pick @ pose)[..., None, None]
        turns = eye + xp.sin(angles) * skew + (1 - xp.cos(angles)) * (skew @ skew)
        posed = relative @ turns[0] @ turns[1]
        absolute: list[Array] = []
        for bone, parent in enumerate(parents):
            absolute.append(posed[bone] if parent < 0 else absolute[parent] @ posed[bone])
        transforms = (xp.stack(absolute) @ inverse)[:, :3]
        blended = (weights @ transforms.reshape(-1, 12)).reshape(-1, 3, 4)
        skinned = (blended[..., :3] * positions[:, None]).sum(2) + blended[..., 3]
        return (_rotate(xp, pose[:3], skinned) + pose[3:6])[corners]

    def run(pose: Array, shares: Array, corners: Array, points: Array) -> tuple[Array, ...]:
        def distances(pose: Array) -> tuple[Array, tuple[Array, Array]]:
            at = corners_at(pose, corners)
            edges = at[:, -1:] - at[:, :-1]
            value = points - at[:, -1] + (shares[..., None] * edges).sum(1)
            return value, (value, edges)

        jacobian, (value, edges) = f.func.jacfwd(distances, has_aux=True)(pose)
        return value, xp.concatenate([xp.swapaxes(edges, 1, 2), jacobian], 2)

    return run, problem[:4]


def prepare_lstm(f: Framework, problem: lstm.Problem) -> Prepared:
    xp = f.xp

    def layer(signal: Array, weights: Array, biases: Array, state: Array) -> Array:
        def step(memory: tuple[Array, Array], gated: tuple[Array, Array]) -> tuple[Any, Array]:
            hidden, cell = memory
            admit, change = hidden * weights[1::2] + biases[1::2]
            cell = cell * gated[0] + f.sigmoid(admit) * xp.tanh(change)
            hidden = gated[1] * xp.tanh(cell)
            return (hidden, cell), hidden

        # The forget and output gates see only the input, so they are taken out of the loop.
        gated = f.sigmoid(signal[:, None] * weights[::2] + biases[::2])
        return f.scan(step, (state[0], state[1]), gated)[1]

    def objective(gates: Array, ends: Array, state: Array, text: Array) -> Array:
        signal = text[:-1] * ends[0]
        for i in range(len(gates)):
            signal = layer(signal, gates[i, 0], gates[i, 1], state[i])
        scores = signal * ends[1] + ends[2]
        return (text[1:] * (xp.log(xp.exp(scores).sum(1) + 2)[:, None] - scores)).mean()

    def run(*args: Array) -> tuple[Array, ...]:
        value, gradients = f.value_and_grad(objective, (0, 1))(*args)
        return value, *gradients

    return run, problem
