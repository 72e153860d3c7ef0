"""The loss of an LSTM with diagonal weights that predicts a text's bits, and its gradient."""

from pathlib import Path
from typing import NamedTuple

import halide as hl
import numpy as np

import pyhalgrad as phg

from ._shared import F64, Numbers, define


class Problem(NamedTuple):
    # (L, 2, 4, B): each layer's weights and biases for its forget, input, output and change gates.
    gates: np.ndarray
    ends: np.ndarray  # (3, B): the input's weights, then the output's weights and biases
    state: np.ndarray  # (L, 2, B): each layer's first hidden and cell values
    text: np.ndarray  # (T, B)


def read(path: Path) -> Problem:
    numbers = Numbers(path)
    layers, length, bits = numbers.sizes(3)
    shapes = (layers, 2, 4, bits), (3, bits), (layers, 2, bits), (length, bits)
    return Problem(*(numbers.take(*shape) for shape in shapes))


def sigmoid(value: hl.Expr) -> hl.Expr:
    return 1 / (1 + hl.exp(-value))


@hl.generator(name="adbench_lstm_layer")
class Layer:
    """One layer's hidden values after each step, as a scan over time."""

    inputs = hl.InputBuffer(F64, 2)
    gates = hl.InputBuffer(F64, 3)
    state = hl.InputBuffer(F64, 2)
    output = hl.OutputBuffer(F64, 2)

    def generate(self) -> None:
        b, t = hl.vars("b t")
        step = hl.RDom([(0, self.inputs.height())]).x
        memory = hl.Func("memory")
        memory[b, t] = (self.state[b, 0], self.state[b, 1])
        hidden, cell = memory[b, step][0], memory[b, step][1]
        forget, admit, emit, change = (
            source * self.gates[b, gate, 0] + self.gates[b, gate, 1]
            for gate, source in enumerate([self.inputs[b, step], hidden] * 2)
        )
        cell = cell * sigmoid(forget) + sigmoid(admit) * hl.tanh(change)
        memory[b, step + 1] = (sigmoid(emit) * hl.tanh(cell), cell)
        self.output[b, t] = memory[b, t + 1][0]


@hl.generator(name="adbench_lstm_loss")
class Loss:
    """The mean cross entropy; ADBench adds 2 to each softmax's denominator."""

    scores = hl.InputBuffer(F64, 2)
    truth = hl.InputBuffer(F64, 2)
    output = hl.OutputScalar(F64)

    def generate(self) -> None:
        t = hl.Var("t")
        bits, steps = self.scores.width(), self.scores.height()
        bit, r = hl.RDom([(0, bits)]).x, hl.RDom([(0, bits), (0, steps)])
        log_total = define("log_total", (t,), hl.log(hl.sum(hl.exp(self.scores[bit, t])) + 2))
        surprise = self.truth[r.x, r.y] * (log_total[r.y] - self.scores[r.x, r.y])
        self.output[()] = hl.sum(surprise) / (bits * steps)


layer, loss = phg.operator(Layer), phg.operator(Loss)


def objective(
    gates: np.ndarray, ends: np.ndarray, state: np.ndarray, text: np.ndarray
) -> np.ndarray:
    signal = text[:-1] * ends[0]
    for i in range(gates.shape[0]):
        signal = layer(signal, gates[i], state[i])
    return loss(signal * ends[1] + ends[2], text[1:])


_value_and_grad = phg.value_and_grad(objective, argnums=(0, 1))


def differentiate(problem: Problem) -> tuple[np.ndarray, ...]:
    """The loss, then its gradients for the gates and the ends."""
    value, gradients = _value_and_grad(*problem)
    return value, *gradients
