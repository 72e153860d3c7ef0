"""The verifier of plans catches planted faults, and no pass lets the phases mix."""

import dataclasses

import halide as hl
import numpy as np
import pytest
from pipelines import define, x, y

import pyhalgrad as phg
from pyhalgrad.schedule import boxes, lower, tiles
from pyhalgrad.schedule.verify import PlanError, verify_plan
from pyhalgrad.target import host_targets
from pyhalgrad.tracing.graph import plan_for, recording

F32 = hl.Float(32)
c = hl.Var("c")


def plan_of(f, *arguments):
    with recording() as programs:
        phg.vjp(f, *arguments)
    return plan_for(programs[0], host_targets()[0])[0]


def stencils():
    a = hl.ImageParam(F32, 2, "a")
    f = hl.BoundaryConditions.repeat_edge(a)
    for _ in range(3):
        f = define(hl.sin(sum(f[x + i, y - i] for i in range(-2, 3))))
    return phg.operator(f, inputs=[a]), np.ones((99, 99), np.float32)


def pooling():
    a, labels = hl.ImageParam(F32, 3, "a"), hl.ImageParam(hl.Int(32), 2, "labels")
    r, sums = hl.RDom([(0, a.width()), (0, a.height())]), define(hl.f32(0), x, c)
    sums[hl.clamp(labels[r.x, r.y], 0, 7), c] += a[r.x, r.y, c]
    pooled = define(sums[hl.clamp(labels[x, y], 0, 7), c], x, y, c)
    return phg.operator(pooled, inputs=[a, labels], channel_axis=-1)


def test_a_box_that_is_too_small_is_caught(monkeypatch):
    assert plan_of(*stencils()).kernels
    monkeypatch.setattr(boxes, "hull", lambda known, box: known or box)
    with pytest.raises(PlanError, match=r"reads .* which has"):
        plan_of(*stencils())


@pytest.mark.parametrize(("shift", "fault"), [(1, "writes"), (-1, "unwritten")])
def test_tiles_that_miss_their_buffer_are_caught(monkeypatch, shift, fault):
    def part_of(*arguments):
        box, domain = tiles.part_of(*arguments)
        return (*box[:-1], (box[-1][0], box[-1][1] + shift)), domain

    monkeypatch.setattr(lower, "part_of", part_of)
    with pytest.raises(PlanError, match=fault):
        plan_of(*stencils())


def test_a_forward_kernel_that_reads_a_cotangent_is_caught():
    plan = plan_of(*stencils())
    verify_plan(plan, early_inputs={0})
    all_forward = tuple(kernel._replace(phase=0) for kernel in plan.kernels)
    with pytest.raises(PlanError, match="which phase 0 does not have"):
        verify_plan(dataclasses.replace(plan, kernels=all_forward), early_inputs={0})


@pytest.mark.parametrize("channels", [1, 2, 3])
def test_pooling_over_labels_is_its_own_transpose(channels):
    rng, pool = np.random.default_rng(0), pooling()
    labels = rng.integers(0, 8, (200, 300), np.int32)
    image, cotangent = rng.random((2, 200, 300, channels), np.float32)
    output, pullback = phg.vjp(lambda a: pool(a, labels), image)
    for got, given in (output, image), (pullback(cotangent)[0], cotangent):
        sums = [np.bincount(labels.ravel(), given[..., k].ravel()) for k in range(channels)]
        np.testing.assert_allclose(got, np.transpose(sums)[labels], rtol=1e-6)
