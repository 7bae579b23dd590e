"""The whole loop on this machine's CPU: collect, plan, make the top changes, review them, and guard them.

The model is three layers of GPT-2 with random weights, so nothing is downloaded. `make demo-live` runs this.
"""

import subprocess
import sys
from functools import partial
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2Model

from pytest_fusionscope.api import analyze, collect, review


def main(folder):
    torch.manual_seed(0)
    config = GPT2Config(n_layer=3, n_embd=256, n_head=8, use_cache=False, attn_implementation="eager")
    model, tokens = GPT2Model(config).eval(), torch.randint(config.vocab_size, (4, 512))

    @torch.no_grad()
    def step():
        return model(tokens).last_hidden_state

    expected = step()
    result = analyze(collect(step, folder / "before", overwrite=True))
    print(result)
    [before] = result.captures

    # The plan's two calls. This model has a switch for the first, and a module to replace for the second.
    model.set_attn_implementation("sdpa")
    for layer in model.h:
        layer.mlp.act.forward = partial(torch.nn.functional.gelu, approximate="tanh")
    torch.testing.assert_close(step(), expected, atol=1e-4, rtol=1e-4)
    made = [item for item in before.plan if item.operator in ("ScaledDotProductAttention", "Gelu")]
    low_ms, high_ms = (sum(item.saved_us[end] for item in made) / 1000 for end in (0, 1))
    print(f"\nMade: {'; '.join(item.title for item in made)}.")
    print(
        f"The model's results are the same. The plan said that this saves {low_ms:.0f} to {high_ms:.0f} ms.\n"
    )
    reviewed = review(folder / "before", collect(step, folder / "after", overwrite=True))
    print(reviewed)

    # Times on a shared machine may say anything, so only what does not vary is checked.
    found = {op for change in reviewed.reviews if change.work != "unequal" for op in change.fused}
    if len(made) != 2 or not found >= {item.operator for item in made}:
        sys.exit("the plan should list both calls, and the review should find both")
    test = folder / "test_guard.py"
    test.write_text(
        reviewed.guard or "def test_stays_fast(fusion_guard):\n    fusion_guard.assert_no_regression()\n"
    )
    if not guard_passes(test, folder / "after", "--fusion-update") or guard_passes(test, folder / "before"):
        sys.exit("the guard should pass on the changed model, and fail on the old one")
    print(f"\n{test} passes on the changed model, and fails on the old one.")


def guard_passes(test, profile, *flags):
    command = [
        sys.executable,
        "-m",
        "pytest",
        test,
        f"--fusion-profile={profile}",
        "-k",
        "stays_fast",
        *flags,
    ]
    return subprocess.run(command, capture_output=True, check=False).returncode == 0


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/live"))
