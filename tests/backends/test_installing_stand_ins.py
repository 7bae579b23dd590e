"""`install_stand_ins`, and what torch sees of a stand-in."""

import subprocess
import sys
from importlib.util import find_spec
from types import ModuleType

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import install_stand_ins

torch = pytest.importorskip("torch")

PACKAGES = ["torch_npu", "mindiesd", "mindspeed", "mindspeed.ops", "mindspeed.ops.npu_matmul_add"]
MODELS = """
import torch
from diffusers import UNet2DConditionModel
from transformers import LlamaConfig, LlamaForCausalLM
"""
RUN_MODELS = """
sizes = dict(vocab_size=8, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
LlamaForCausalLM(LlamaConfig(**sizes))(torch.ones(1, 3, dtype=torch.long))
unet = UNet2DConditionModel(
    block_out_channels=[8], down_block_types=["CrossAttnDownBlock2D"], up_block_types=["CrossAttnUpBlock2D"],
    layers_per_block=1, norm_num_groups=2, cross_attention_dim=8, attention_head_dim=2,
)
unet(torch.ones(1, 4, 4, 4), 1, torch.ones(1, 2, 8))
"""
INSTALL = "from pytest_fusionscope.api import install_stand_ins; install_stand_ins()\n"


@pytest.fixture
def nothing_installed():
    before = {name: sys.modules.pop(name) for name in PACKAGES if name in sys.modules}
    yield
    for name in PACKAGES:
        sys.modules.pop(name, None)
    sys.modules.update(before)


@pytest.mark.usefixtures("nothing_installed")
class TestInstalling:
    def test_the_vendors_packages_can_be_imported(self):
        install_stand_ins()
        import mindiesd
        import torch_npu
        from mindspeed.ops.npu_matmul_add import npu_matmul_add_fp32

        install_stand_ins()
        assert sys.modules["torch_npu"] is torch_npu
        assert torch_npu.npu_swiglu is torch.ops.npu.npu_swiglu
        assert callable(mindiesd.layernorm_scale_shift) and callable(npu_matmul_add_fp32)
        assert find_spec("torch_npu") and not hasattr(torch, "npu")
        with pytest.raises(AttributeError, match=r"torch_npu\.npu_mish has no stand-in"):
            torch_npu.npu_mish(torch.ones(2))

    def test_the_real_torch_npu_is_not_replaced(self):
        real = sys.modules["torch_npu"] = ModuleType("torch_npu")
        with pytest.raises(FusionscopeError, match="the real torch_npu is already imported"):
            install_stand_ins()
        assert sys.modules["torch_npu"] is real

    def test_an_installed_library_is_not_shadowed(self, tmp_path, monkeypatch):
        (tmp_path / "mindspeed.py").write_text("")
        monkeypatch.syspath_prepend(tmp_path)
        install_stand_ins()
        assert find_spec("mindspeed").origin == str(tmp_path / "mindspeed.py")

    def test_without_torch_it_says_what_to_install(self, monkeypatch):
        monkeypatch.setitem(sys.modules, "torch", None)
        with pytest.raises(FusionscopeError, match="pip install torch"):
            install_stand_ins()


@pytest.mark.parametrize("start", [INSTALL + MODELS, MODELS + INSTALL], ids=["before", "after"])
def test_model_libraries_still_run(start):
    if not (find_spec("transformers") and find_spec("diffusers")):
        pytest.skip("needs transformers and diffusers")
    subprocess.run([sys.executable, "-c", start + RUN_MODELS], check=True, timeout=600)


def test_the_backend_itself_needs_no_torch():
    code = "import sys, pytest_fusionscope.backends.ascend; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


def test_an_operator_without_a_derivative_runs_forward_only(npu):
    x = torch.ones(2, 4, requires_grad=True)
    y = npu.npu_add_rms_norm(x, x, torch.ones(4))[0]
    with pytest.raises(RuntimeError, match="npu_add_rms_norm has no derivative"):
        y.sum().backward()


def test_a_result_can_be_written_to_in_training(npu):
    x = torch.ones(1, 2, 2, requires_grad=True)
    y = npu.npu_group_norm_swish(x, 1, torch.ones(2), torch.ones(2))[0].add_(1)
    y = npu.npu_rms_norm(y, torch.ones(2))[0].add_(1)
    npu.npu_swiglu(y).mul_(2).sum().backward()
    assert x.grad is not None


def test_autocast_does_not_reach_inside(npu):
    x = torch.randn(1, 2, 3, 8)
    with torch.autocast("cpu"):
        inside = npu.npu_fusion_attention(x, x, x, 2, "BNSD")[0]
    assert torch.equal(inside, npu.npu_fusion_attention(x, x, x, 2, "BNSD")[0])


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_recording_has_one_operator_for_each_call_and_each_derivative(npu, device):
    from pytest_fusionscope.dataflow.recording.mode import Recorder

    x, table = (
        torch.ones(1, 2, 3, 8, device=device, requires_grad=True),
        torch.ones(1, 1, 3, 4, device=device),
    )
    gamma, grad = torch.ones(8, device=device), torch.ones(1, 2, 3, 4, device=device)
    recorder = Recorder(None)
    with recorder.running():
        y = npu.npu_rotary_mul(npu.npu_swiglu(npu.npu_rms_norm(x, gamma)[0]), table, table)
        torch.autograd.grad(npu.npu_fusion_attention(y, y, y, 2, "BNSD")[0], x, grad)
    names = [operator.name.split(".")[1] for operator in recorder.result().operators]
    assert [name.removeprefix("npu_") for name in names] == [
        *("rms_norm", "swiglu", "rotary_mul", "fusion_attention", "fusion_attention_grad"),
        *("add", "add"),  # the gradients of query, key and value
        *("rotary_mul_backward", "swiglu_backward", "rms_norm_backward"),
    ]
