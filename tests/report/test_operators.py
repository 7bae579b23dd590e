"""Recognised operators in each output."""

from made_up import write_capture
from programs import WALL, written
from spellings import SPELLINGS


def test_an_operator_outside_the_table_is_in_every_output(command, tmp_path):
    attention = written(SPELLINGS["FusedInferAttentionScore"], miss=False, name="FusedInfer").kernels
    biased = written(SPELLINGS["AddRmsNorm"], miss=True, name="AddRmsNorm").kernels
    write_capture(tmp_path / "run", [[*attention, *biased, WALL]] * 3)
    [capture] = command("analyze", "run", "--chip", "A2", "--json", "--out", "out").json["captures"]
    named, missed = capture["blocks"][0]["operators"]
    assert (named["operator"], named["call"]) == (
        "FusedInferAttentionScore",
        "torch_npu.npu_fused_infer_attention_score",
    )
    assert named["rows"] == [list(range(first, first + 7)) for first in (0, 10, 20)]
    # Two Cubes of 50 us and five Vec kernels of 10.
    assert (named["duration_us"], named["exclusive"], named["unit"]) == (150, True, None)
    assert (missed["operator"], missed["call"], missed["snippet"]) == (None, None, None)
    [unit] = capture["blocks"][0]["units"]
    assert (unit["operator"], unit["name"]) == (None, missed["unit"])
    outputs = [
        path.read_text("utf-8") for suffix in ("md", "html") for path in tmp_path.glob(f"out/*.{suffix}")
    ]
    assert len(outputs) == 3
    for text in (command("analyze", "run").out, *outputs):
        assert "FusedInferAttentionScore" in text or "npu_fused_infer_attention_score" in text
        assert "AddRmsNorm, but the Add is a broadcast bias" in text
