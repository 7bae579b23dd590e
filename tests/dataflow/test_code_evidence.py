"""Rule 1, from source and from call stacks."""

import json

import pytest

from pytest_fusionscope import FusionscopeError

from made_up import EPOCH_NS, cube, write_capture
from support import X, analysis_of, chains, load, plan, refused, vec

TWO = f"{X};{X}"


@pytest.fixture
def with_source(tmp_path):
    def run(text, kernels):
        (tmp_path / "model.py").write_text("raise SystemExit('never run')\n" + text)
        return plan(kernels, source=(str(tmp_path / "model.py"),))

    return run


def test_helpers_are_followed_and_views_launch_nothing(with_source):
    source = """
def squash(x, scale: float):
    return torch.tanh(x.view(-1)) * (scale + 1)
class Head:
    def __init__(self):
        self.proj = nn.Linear(8, 256)
    def forward(self, x):
        return squash(self.proj(x).to(x.dtype), 2.0)
"""
    [unit] = with_source(source, [cube("MatMul", 50, "64,8;8,256", X), vec("Tanh"), vec("Muls")]).units
    assert (unit.function, unit.evidence) == ("Head.forward (model.py:9)", ("code",))


def test_code_overrules_a_link_that_shapes_suggest(with_source):
    kernels = [vec("Relu"), vec("Tanh")]
    analysis = with_source("def f(a, b):\n    return a.relu(), b.tanh()\n", kernels)
    assert (chains(plan(kernels)), chains(analysis)) == (["Relu+Tanh"], [])
    assert refused(analysis) == {("code-overrules", "Relu+Tanh")}


def test_code_supplies_links_where_there_are_no_shapes(with_source):
    blind = [vec(op, inputs=None, outputs=None) for op in ("Exp", "Neg", "Abs")]
    source = (
        "def f(x, flip):\n    if flip:\n        x = x.sin()\n    else:\n        x = x.exp()\n    "
        "return (-x).abs()\n"
    )
    assert (chains(plan(blind)), chains(with_source(source, blind))) == ([], ["Exp+Neg+Abs"])


def test_what_does_not_align_is_said(with_source):
    analysis = with_source(
        "def f(x):\n    return mystery(x.relu(), 3).sum().tanh()\n", [vec("Relu"), vec("Tanh")]
    )
    assert analysis.units[0].function is None
    assert (analysis.findings[-1].code, analysis.findings[-1].message[-1]) == ("source-unaligned", "f")


def test_two_functions_that_fit_equally_are_not_guessed_between(with_source):
    analysis = with_source(
        "def f(x):\n    return x.relu().tanh()\ndef g(x):\n    return x.relu().tanh()\n",
        [vec("Relu"), vec("Tanh")],
    )
    assert (analysis.units[0].function, analysis.findings[-1].code) == (None, "source-ambiguous")


def test_a_syntax_error_names_its_line(with_source):
    with pytest.raises(FusionscopeError, match=r"model\.py:2: not valid Python"):
        with_source("def (", [vec("Relu")])


def trace_events(stacks):
    yield {
        "ph": "X",
        "cat": "python_function",
        "name": "nn.Module: Gate_0",
        "pid": 1,
        "tid": 1,
        "ts": "0",
        "dur": 99,
    }
    for index, stack in enumerate(stacks):
        start = EPOCH_NS + 1000 + index * 11_000
        host = {"pid": 1, "tid": 1, "ts": f"{10 + index}.5"}
        flow = {"cat": "async_npu", "name": "torch_to_npu", "id": start}
        yield host | {
            "ph": "X",
            "cat": "cpu_op",
            "name": "aten::op",
            "dur": 0.2,
            "args": {"Call stack": stack},
        }
        yield host | flow | {"ph": "s"}
        yield flow | {"ph": "f", "pid": 9, "tid": 2, "ts": f"{start // 1000}.{start % 1000:03d}"}


@pytest.fixture
def traced(tmp_path):
    def run(stacks, cut=None):
        write_capture(tmp_path, [[vec(op, inputs=None, outputs=None) for op in ("Exp", "Neg")]])
        (tmp_path / "trace_view.json").write_text(json.dumps(list(trace_events(stacks)))[:cut])
        return analysis_of(load(tmp_path))

    return run


CALLER = ";\r\n/x/site-packages/torch/nn/modules/module.py(15): _call_impl;\r\n/job/train.py(3): main"


def test_kernels_of_one_call_are_one_group(traced):
    [unit] = traced([f"/job/net.py({line}): gate{CALLER}" for line in (7, 8)]).units
    assert (unit.function, unit.modules, unit.evidence) == (
        "gate (/job/net.py:7) via Gate",
        ("Gate_0",),
        ("code",),
    )


def test_across_functions_a_link_is_needed(traced):
    assert traced([f"/job/net.py(7): {function}{CALLER}" for function in ("gate", "other")]).units == []


def test_a_cut_off_trace_is_a_warning(traced):
    assert traced(["", ""], cut=-20).findings[-1].code == "stacks-unreadable"
