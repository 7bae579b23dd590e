"""The whole loop on this machine's CPU: collect, plan, make the top changes, and collect again.

The model is three layers of GPT-2 with random weights, so nothing is downloaded. `make demo-live` runs this.
"""

import sys
from functools import partial
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2Model

from pytest_fusionscope.api import analyze, collect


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
    [after] = analyze(collect(step, folder / "after", overwrite=True)).captures

    print()
    made = [item for item in before.plan if item.operator in ("ScaledDotProductAttention", "Gelu")]
    for item in made:
        print(f"Made: {item.title}")
    low_ms, high_ms = (sum(item.saved_us[end] for item in made) / 1000 for end in (0, 1))
    before_ms, after_ms = before.step.period_us / 1000, after.step.period_us / 1000
    print(f"The model's results are the same, and its step went from {before_ms:.0f} to {after_ms:.0f} ms.")
    print(f"That is {before_ms - after_ms:.0f} ms less. The plan said {low_ms:.0f} to {high_ms:.0f} ms.")
    if len(made) != 2 or any(item.operator == done.operator for item in after.plan for done in made):
        sys.exit("the plan should list both calls before the change, and neither after it")


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "build/live"))
