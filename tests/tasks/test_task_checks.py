"""The `fusion_task` fixture. No test here reads a real clock."""

from itertools import count
from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch")

from pytest_fusionscope.api import import_vendor, stand_ins  # noqa: E402
from pytest_fusionscope.api.tasks import task_checks  # noqa: E402
from pytest_fusionscope.contracts import memory  # noqa: E402
from pytest_fusionscope.tasks import (  # noqa: E402
    Band,
    Case,
    Counts,
    Input,
    Integers,
    Mask,
    Normal,
    Twice,
    once,
    timing,
)
from pytest_fusionscope.tasks.checks import is_unwritten  # noqa: E402
from pytest_fusionscope.tasks.closeness import faults_in  # noqa: E402
from pytest_fusionscope.tasks.shrinking import shrunk  # noqa: E402

SMALL, LARGE = (Case(calls, x=Input((rows, 64), torch.float32)) for calls, rows in ((10, 2), (3, 5)))


@pytest.fixture
def told():
    return []


@pytest.fixture
def costing(monkeypatch):
    """Makes functions that take so many microseconds a row, on a clock that nothing else moves."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timing, "_FLUSH_BYTES", 64)

    def function_of(cost):
        def function(x):
            clock.now += len(x) * (cost() if callable(cost) else cost) / 1e6
            return x + 1

        return function

    return function_of


def unwritten(x):
    raise NotImplementedError


def test_cases_are_weighted_by_their_calls(costing, told):
    checks = task_checks("cpu", told.append, pytest.skip)
    saving = checks.assert_faster(costing(1), costing(4), [SMALL, LARGE], 99)
    # 10 calls of 2 rows and 3 of 5 are 35 rows.
    assert (saving.reference_us, saving.saved_us) == pytest.approx((140, 105))
    assert told == [
        "on cpu, the reference takes 140.0 us a step; candidate saves 105.0 us (105.0 to 105.0); "
        "the plan expected 99.0 us"
    ]
    # One call of each stays: 9 of 2 rows and 2 of 5 go.
    hoisted = checks.assert_faster(costing(0), costing(4), [SMALL, LARGE], 99, once_a_step=True)
    assert hoisted.saved_us == pytest.approx(112)


def test_a_slower_candidate_fails_and_noise_does_not(costing, told):
    checks, turns = task_checks("cpu", told.append, pytest.skip), count()
    with pytest.raises(AssertionError, match=r"candidate saves -0\.2 us"):
        checks.assert_faster(costing(4.01), costing(4), [SMALL], 1)
    checks.assert_faster(costing(lambda: (3, 5.1)[next(turns) % 2]), costing(4), [SMALL], 1)
    assert "within the noise" in told[-1]


def test_the_interval_is_that_of_the_sign_test():
    # Of 31 samples, the tables give the 10th and the 22nd.
    assert timing.median_interval(range(1, 32)) == (10, 22)


def test_a_build_gets_its_figure_to_beat(costing, told, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: costing(3))
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    checks = task_checks("cpu", told.append, pytest.skip)
    with pytest.raises(pytest.skip.Exception, match="not written yet"):
        checks.assert_faster(unwritten, costing(4), [SMALL], 1, and_compiled=True)
    assert "torch.compile saves 20.0 us" in told[0]
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: 1 / 0)
    checks.assert_faster(costing(1), costing(4), [SMALL, LARGE], 1, and_compiled=True)
    assert told[1].startswith("torch.compile was not timed: ZeroDivisionError")


@pytest.mark.parametrize("side", [0, 1])
def test_a_stand_in_is_never_timed(costing, side):
    vendor, sides = import_vendor("torch_npu"), [costing(1), costing(1)]
    sides[side] = lambda x: vendor.npu_swiglu(x)
    with pytest.raises(pytest.skip.Exception, match="stand-in"):
        task_checks("cpu", print, pytest.skip).assert_faster(*sides, [SMALL], 1)


def test_the_real_package_is_not_given_tensors_on_the_cpu(monkeypatch):
    monkeypatch.setattr(stand_ins, "_real", set())
    assert import_vendor("torch") is torch
    with pytest.raises(pytest.skip.Exception, match="real package"):
        task_checks(None, print, pytest.skip).assert_values(lambda x: x, lambda x: x, SMALL)
    with pytest.raises(AttributeError, match="absent_package is not installed"):
        import_vendor("absent_package").operator  # noqa: B018


def test_a_device_is_timed_by_its_events_with_cold_caches_and_in_turn(monkeypatch):
    log = []

    class Event:
        def __init__(self, enable_timing):
            assert enable_timing

        def record(self):
            log.append("|")

        def elapsed_time(self, end):
            assert log[-1] == "wait"
            return 0.5

    device = SimpleNamespace(Event=Event, synchronize=lambda name: log.append("wait"))
    flush = SimpleNamespace(zero_=lambda: log.append("flush"))
    monkeypatch.setattr(timing, "torch", SimpleNamespace(npu=device, int32=0, empty=lambda *_, **__: flush))
    times = timing.Stopwatch("npu:1").rounds([lambda: log.append("a"), lambda: log.append("b")], 2)
    assert times == [[500, 500], [500, 500]]
    assert " ".join(log) == "a b a b a b wait flush | a | flush | b | flush | b | flush | a | wait"


def test_a_step_that_trains_is_timed_with_its_backward_pass():
    x = torch.ones(3, requires_grad=True)
    assert timing.job_of(lambda x: x * 0, [x])()[0].tolist() == [0, 0, 0]


def test_a_case_that_does_not_fit_is_checked_on_a_smaller_one(monkeypatch, told):
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**26)
    case = Case(
        1,
        x=Input((2, 2**30, 64), torch.float32, strides=(2**37, 128, 1)),
        rows=Input((2**31,), torch.int64, Integers(0, 2**31)),
    )

    def reference(x, rows):
        assert (x.shape[-1], x.stride()[1:]) == (64, (128, 1))
        return x.flatten(0, 1)[rows] + x.flatten(0, 1)

    checks = task_checks(None, told.append, pytest.skip)
    checks.assert_values(reference, reference, case)
    assert told[0].startswith("checked on a smaller case, x [2, ")
    assert told[0].endswith("does not fit this machine's memory")
    with pytest.raises(AssertionError):
        checks.assert_values(lambda *inputs: 1.1 * reference(*inputs), reference, case)
    told.clear()
    checks.assert_values(torch.exp, torch.exp, SMALL)
    assert told == []
    with pytest.raises(pytest.skip.Exception, match="no smaller one"):
        checks.assert_values(reference, lambda x, rows: x.reshape(2**31, 64), case)


def test_rows_are_halved_before_a_width_of_the_same_length():
    case = Case(1, x=Input((512, 512), torch.float32), weight=Input((512, 512), torch.float32, Normal(0.02)))

    def shapes(most_elements):
        smaller = shrunk(torch.mm, case, most_effort=2**40, most_elements=most_elements).case
        return [each.shape for each in smaller.inputs.values()]

    # The weight, and 64 rows each of x and of the result.
    assert shapes(512 * 512 + 2 * 64 * 512) == [(64, 512), (512, 512)]
    assert shapes(512 * 512) == [(8, 256), (256, 256)]


def test_only_a_function_that_is_not_written_is_skipped():
    def unsupported(x):
        if x.dim():
            raise NotImplementedError
        return x

    assert (is_unwritten(unwritten), is_unwritten(unsupported)) == (True, False)
    with pytest.raises(NotImplementedError):
        task_checks(None, print, pytest.skip).assert_values(unsupported, torch.exp, SMALL)


def test_contents():
    def drawn(shape, dtype, contents):
        return Case(1, x=Input(shape, dtype, contents)).tensors()[0]

    assert drawn((3, 4), torch.int8, Band(1, 0, window=2)).tolist() == [
        [1, 1, 0, 0],
        [0, 1, 1, 0],
        [0, 0, 1, 1],
    ]
    assert sorted(drawn((5,), torch.int32, Integers(2, 7, distinct=True)).tolist()) == [2, 3, 4, 5, 6]
    assert drawn((16,), torch.int64, Integers(3, 4, ignored=-100)).tolist() == ([3] * 7 + [-100]) * 2
    assert drawn((4,), torch.int64, Counts(9)).sum() == drawn((4,), torch.int64, Counts(9, True))[-1] == 9
    assert drawn((50, 2), torch.float16, Mask(0.0, float("-inf"))).isinf().sum(dim=1).tolist() == [1] * 50
    for columns, sources in ((1, [0, 0, 2, 2, 4, 4, 6, 6]), (2, [0, 1, 0, 1, 4, 5, 4, 5])):
        row = drawn((8,), torch.float32, Twice(columns)).tolist()
        assert [row.index(each) for each in row] == sources


@pytest.mark.parametrize(
    ("code", "moved", "step", "passes"),
    [
        (1, 10, 1, True),  # 1% of the sum, though 10% by L2
        (1, 30, 1, False),
        (1, 5, 2, False),  # as small a sum, but past the next bin
        (25, 400, 1, True),
        (25, 1000, 1, False),  # rounded up throughout: 4% by either measure
    ],
)
def test_a_few_quantised_values_may_fall_into_the_next_bin(code, moved, step, passes):
    wanted = torch.full((1000,), code, dtype=torch.int8)
    got = wanted.clone()
    got[:moved] += step
    assert (not list(faults_in([got], [wanted]))) == passes


def test_what_is_prepared_once_follows_other_tensors():
    calls = []
    prepare, one, other = once(calls.append), torch.ones(1), torch.ones(1)
    for tensor in (one, one, other, other):
        prepare(tensor)
    assert [each is one for each in calls] == [True, False]


def test_the_option_and_the_summary(pytester, costing):
    pytester.makepyfile(
        """
        import torch
        from pytest_fusionscope.tasks import Case, Input

        def test_speed(fusion_task):
            fusion_task.assert_faster(torch.exp, torch.exp, [Case(1, x=Input((2,), torch.float32))], 7)
        """
    )
    pytester.runpytest().assert_outcomes(skipped=1)
    timed = pytester.runpytest("--fusion-device=cpu")
    timed.stdout.fnmatch_lines(["*fusion tasks*", "*test_speed: on cpu, *the plan expected 7.0 us"])
    pytester.runpytest("--fusion-device=tpu").stderr.fnmatch_lines(["*'tpu' is not available here*"])
