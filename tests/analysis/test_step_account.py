"""Made-up kernels are 1 us apart unless a test says otherwise."""

from dataclasses import replace

import pytest
from pytest import approx

from made_up import collective
from support import analysis_of, made, vec


def step_of(steps, **options):
    return analysis_of(made(steps, **options)).step


def times(phase):
    return phase.period_us, phase.compute_us, phase.communication_us, phase.idle_us


def test_the_three_parts_sum_to_the_period():
    step = step_of([[vec("Relu"), collective(50), vec("Neg", 20)]] * 4)
    assert (step.count, step.bound) == (4, "communication")
    assert times(step) == approx((83, 30, 50, 3))
    assert sum(phase.period_us for phase in step.phases) == approx(83)


def test_communication_under_compute_is_compute():
    step = step_of([[vec("Relu", 30), collective(50, alongside=True), vec("Neg", 20)]] * 3)
    assert times(step) == approx((72, 50, 20, 2), abs=0.01)


def test_two_streams_count_each_instant_once():
    step = step_of([[vec("Relu", 30), vec("Neg", 20, stream=2, alongside=True)]] * 3)
    assert times(step) == approx((31, 30, 0, 1))


@pytest.mark.parametrize(("gap_us", "bound"), [(9, "device"), (11, "host")])
def test_a_step_is_host_bound_when_idle_time_leads(gap_us, bound):
    assert step_of([[vec("Relu"), vec("Neg")]] * 3, gap_us=gap_us).bound == bound


def test_warm_up_is_no_part_of_a_step():
    step = step_of([[vec("Relu", 900)], [vec("Relu")], [vec("Relu")]], step_ids=[None, 7, 8])
    assert (step.count, step.period_us) == (2, approx(11))


@pytest.mark.parametrize("steps", [1, 2, 5])
@pytest.mark.parametrize(
    ("op", "us", "waits_us"),
    [
        ("MoeDistributeDispatchV2", 101, 101),
        ("MoeDistributeDispatchV2", 99, 0),
        ("MatmulAllReduce", 900, 0),
        ("mega_moe_kernel", 900, 0),
        ("DispatchFFNCombine", 900, 0),
    ],
)
def test_a_steady_wait_does_not_depend_on_the_number_of_steps(steps, op, us, waits_us):
    """The plain kernels take 10 us."""
    assert step_of([[vec("Relu"), vec(op, us), vec("Neg")]] * steps).peer_wait_us == approx(waits_us)


def test_one_long_launch_among_its_like_waits():
    step = step_of([[vec("Relu"), vec("MatmulAllReduce", us)] for us in (90, 90, 990)])
    assert step.peer_wait_us == approx(990 / 3)


@pytest.mark.parametrize(("op", "waits_us"), [("hcom_receive_", 500), ("hcom_allReduce_", 0)])
def test_a_receive_waits_for_peers(op, waits_us):
    step = step_of([[vec("Relu"), replace(collective(500), op=op, name=op), vec("Neg")]] * 3)
    assert (step.communication_us, step.peer_wait_us) == approx((500, waits_us))


def test_training_is_split_into_passes():
    step = step_of([[vec("Gelu", 10), vec("GeluGrad", 20), vec("ApplyAdamW", 40)]] * 3)
    assert {phase.label: phase.compute_us for phase in step.phases} == approx(
        {"forward": 10, "backward": 20, "optimiser": 40}
    )


def test_top_kernels_and_one_on_which_no_pipe_is_busy():
    idle = vec("Neg", 60, vec=0.1, load=0.2, store=0.1)
    top = analysis_of(made([[vec("Relu", 20, load=0.9), vec("Relu", 20, load=0.9), idle]] * 3)).top_kernels
    assert [(k.op, k.calls, k.time_us, k.compute_pct, k.no_pipe_busy) for k in top] == [
        ("Neg", 1, 60, 60, True),
        ("Relu", 2, 40, 40, False),
    ]


FORWARD, BACKWARD = [vec("Gelu")], [vec("GeluGrad", 20)]


@pytest.mark.parametrize(
    ("kernels", "expected"),
    [
        ((FORWARD * 4 + BACKWARD * 4 + [vec("ApplyAdamW", 50)]) * 3, [40, 80, 50]),
        (FORWARD * 4 + (FORWARD + BACKWARD) * 4, [40, 120]),
        (FORWARD * 3 + (FORWARD + BACKWARD) * 4 + BACKWARD * 3, [70, 140]),
        (FORWARD * 4 + BACKWARD * 4 + [vec("Mul"), vec("Add"), vec("Axpy")] * 2, [40, 80, 60]),
    ],
    ids=["iterations without step ids", "recomputation", "a pipeline's microbatches", "plain SGD"],
)
def test_each_kernel_goes_to_its_pass(kernels, expected):
    assert [phase.compute_us for phase in step_of([kernels], step_ids=False).phases] == approx(expected)
