"""Every stand-in against the schemas and shape functions in the vendor's wheel, which `make test` unpacks."""

import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_map_only  # noqa: E402

from pytest_fusionscope.backends.ascend.stand_ins.packages import WHEEL_VERSION  # noqa: E402
from pytest_fusionscope.backends.ascend.stand_ins.registry import STAND_INS  # noqa: E402

import wheel_shapes  # noqa: E402
from support import PROJECT  # noqa: E402

SAMPLES = {
    name: samples
    for path in sorted(Path(__file__).parent.glob("samples_*.py"))
    for name, samples in import_module(path.stem).SAMPLES.items()
}
CALLS = [(name, number) for name in STAND_INS for number in range(len(SAMPLES.get(name, ())))]
IN_THE_WHEEL = [name for name, entry in STAND_INS.items() if entry.namespace == "npu"]

# Where a shape function is missing, or cannot be called.
NO_SHAPE_FUNCTION = {
    "npu_add_layer_norm_backward": "the wheel has none",
    "npu_format_cast": "the wheel has none",
    "npu_group_norm_swish_grad": "the wheel has none",
    "npu_moe_gating_top_k_backward": "the wheel has none",
    "npu_top_k_top_p_sample": "the wheel has none",
    "npu_geglu_grad": "the wheel's returns two results, and the schema has one",
}
# The results in which a shape function differs from the C++ that runs on a device. We follow the C++.
DIFFERENT_RESULTS = {
    "npu_cross_entropy_loss": {2, 3},  # the z-loss results are empty unless they are asked for
    "npu_fusion_attention_grad": {3},  # pse's gradient is a tensor, and never None
}


def sample(name, number):
    torch.manual_seed(0)
    return SAMPLES[name][number]()


def on_meta(call):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), call)


def results_of(name, call):
    args, kwargs = call
    return wheel_shapes.described(STAND_INS[name].operator(*args, **kwargs))


@pytest.fixture(scope="module")
def wheel():
    folder = PROJECT / "build" / f"torch_npu-{WHEEL_VERSION}"
    if not (folder / wheel_shapes.SCHEMAS).is_file():
        pytest.skip(f"the wheel of torch_npu {WHEEL_VERSION} is not unpacked in build/: run `make wheel`")
    return folder


def test_each_stand_in_has_a_sample():
    assert sorted(name for name in SAMPLES if SAMPLES[name]) == sorted(STAND_INS)


def test_the_schemas_are_the_wheels(wheel):
    theirs = wheel_shapes.schemas(wheel)
    for name in IN_THE_WHEEL:  # a schema may quote a default in either way
        assert STAND_INS[name].schema.replace("'", '"') == theirs[name].replace("'", '"')


def test_shapes_and_dtypes_are_those_of_the_wheels_shape_functions(wheel, tmp_path):
    """One test, so that one process loads the wheel however the suite is shared out."""
    calls = {
        (name, number): (name, *on_meta(sample(name, number)))
        for name, number in CALLS
        if name in IN_THE_WHEEL
    }
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    command = [sys.executable, wheel_shapes.__file__, wheel, tmp_path / "calls", tmp_path / "results"]
    subprocess.run(command, check=True, timeout=300)
    differences = []
    for (name, number), theirs in pickle.loads((tmp_path / "results").read_bytes()).items():
        ours = results_of(name, sample(name, number))
        if not isinstance(theirs, list):
            agrees = name in NO_SHAPE_FUNCTION
        else:
            differing = {at for at, pair in enumerate(zip(ours, theirs, strict=False)) if pair[0] != pair[1]}
            agrees = len(ours) == len(theirs) and differing <= DIFFERENT_RESULTS.get(name, set())
        if not agrees:
            differences.append(f"{name}, sample {number}: ours {ours}, the wheel's {theirs}")
    assert not differences, "\n".join(differences)


class Noting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace != "prim":
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(("name", "number"), CALLS)
def test_a_call_is_one_operator_with_the_same_shapes_on_any_kind_of_tensor(name, number):
    expected = results_of(name, sample(name, number))

    def check(call):
        with Noting() as noting:
            assert results_of(name, call) == expected
        assert noting.seen == [STAND_INS[name].operator]

    check(sample(name, number))
    check(on_meta(sample(name, number)))
    with torch.inference_mode():
        check(sample(name, number))
    fake_mode = FakeTensorMode()
    fakes = tree_map_only(torch.Tensor, fake_mode.from_tensor, sample(name, number))
    with fake_mode:
        check(fakes)
