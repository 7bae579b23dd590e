"""A call that holds a collective gives what the MatMul and the real collective give, on each of two ranks.

A recording cannot replay a collective, so each rank runs this file as a program, and runs the layers itself.
"""

import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

from calling import CASES, NEAR_MISSES, npu, step_of, torch  # isort: skip

from cases_serving_collectives import RANKS

from pytest_fusionscope.dataflow.recording.replay import Replay

from observing import observe
from pasting import TOLERANCES, differs

NAMES = [name for name, case in (CASES | NEAR_MISSES).items() if case.ranks == RANKS]


@pytest.fixture(scope="module")
def faults(tmp_path_factory):
    """For each rank, by case."""
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    ranks = [
        subprocess.Popen([sys.executable, __file__, str(rank), folder], env=environment)
        for rank in range(RANKS)
    ]
    try:
        assert [rank.wait(timeout=500) for rank in ranks] == [0] * RANKS
    finally:
        for rank in ranks:
            rank.kill()
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]


@pytest.mark.parametrize("name", NAMES)
def test_on_two_ranks(name, faults):
    assert [each[name] for each in faults] == [""] * RANKS


def recognised(case, found):
    """The sites of its call, and the near misses, which name no call."""
    operators = (each for block in found.blocks for each in block.operators)
    return [each for each in operators if each.call in (f"torch_npu.{case.offered}", None)]


def assert_close(got, wanted, what):
    fault = differs(got, wanted, TOLERANCES[str(wanted.dtype).removeprefix("torch.")])
    assert not fault, f"{what} {fault}"


def pasted(snippet, tensors):
    """The first of the tensors is passed as rows, as the snippet asks."""
    (name, x), *others = tensors.items()
    names = {"torch": torch, "torch_npu": npu(), "group": torch.distributed.group.WORLD, "hcom": "tp"}
    names |= {name: x.flatten(0, -2), **dict(others)}
    exec(snippet.text, names)
    return names["y"]


def check_results(case, snippet):
    with torch.set_grad_enabled(case.trains):
        layer = case.build()
        wanted = layer.run(**layer.tensors)
    incoming, leaves = torch.randn_like(wanted), list(layer.tensors.values())
    if layer.gradient:
        tensors = {layer.gradient: incoming * (wanted > 0), "weight": layer.tensors["weight"].detach()}
        assert_close(pasted(snippet, tensors), torch.autograd.grad(wanted, leaves, incoming)[0], "y")
        return
    got = pasted(snippet, layer.tensors)
    assert_close(got, wanted, "y")
    if case.trains:
        gradients = [torch.autograd.grad(y, leaves, incoming.view(y.shape)) for y in (got, wanted)]
        for name, *pair in zip(layer.tensors, *gradients, strict=True):
            assert_close(*pair, f"the gradient of {name}")


def check_variables(case, snippet, observed):
    """Those that the recording binds are the layer's own tensors."""
    layer, replay = case.build(), Replay(observed.operators, (), observed.memory.__getitem__)
    for name, tensor in ({"weight": layer.tensors["weight"]} if layer.gradient else layer.tensors).items():
        assert torch.equal(replay.value(snippet.takes[name]).flatten(), tensor.flatten()), name


def check_case(case, observed):
    for is_recorded in (True, False):
        found = recognised(case, observed.analysis(chip=case.chip, recorded=is_recorded))
        [fitting] = [each for each in found if each.fits]
        [snippet] = [site.snippet for site in fitting.site_snippets]
        assert fitting.pattern == case.pattern
        assert case.says in snippet.text, snippet.text
        assert ("what a collective carries" in " ".join(fitting.conditions)) != is_recorded
        if is_recorded:
            check_variables(case, snippet, observed)
        check_results(case, snippet)


def check_near_miss(case, observed):
    found = recognised(case, observed.analysis(chip=case.chip))
    assert not any(each.fits for each in found)
    assert case.pattern in " ".join(each.nearest_miss for each in found)


def run_as(rank, folder):
    store = torch.distributed.FileStore(str(folder / "store"), RANKS)
    torch.distributed.init_process_group(
        "gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=120)
    )
    found = dict.fromkeys(NAMES, "")
    for number, name in enumerate(NAMES):
        case, check = (CASES[name], check_case) if name in CASES else (NEAR_MISSES[name], check_near_miss)
        try:
            check(case, observe(step_of(case), folder / f"{rank}-{number}"))
        except Exception:
            found[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    run_as(int(sys.argv[1]), Path(sys.argv[2]))
