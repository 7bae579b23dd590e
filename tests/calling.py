"""Small pieces of torch code, each with the call or the removal that the plan must offer for it.

The modules tests/calls/cases_*.py register them, and tests/calls/test_calls.py runs them. A builder makes the
tensors and returns the step. Whatever it returns from that step is read afterwards.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest

torch = pytest.importorskip("torch")

from pytest_fusionscope.api import install_stand_ins  # noqa: E402

CASES, NEAR_MISSES = {}, {}
HALF, WIDE = torch.bfloat16, torch.float32


@dataclass
class Case:
    build: Callable
    # A call's last name, such as npu_rms_norm, or the start of a removal's title.
    offered: str
    # The pattern that the call is offered for. For a near miss, words of the reason.
    pattern: str = ""
    trains: bool = False
    chip: str | None = "A2"
    # Words that the snippet written with a recording must hold.
    says: str = ""
    # Words of a condition that is stated even with a recording.
    asks: str = ""
    # Without a recording: words of the stated condition that fails here, so that the snippet may be wrong.
    unless: str = ""
    # Without a recording, the kernels alone do not show enough for it to be offered.
    needs_recording: bool = False
    # From the names that the recorded snippet binds, to any others that the unrecorded one asks the user for.
    variables: Callable | None = None
    # With more than one it needs a process group, so test_collective_calls.py runs it.
    ranks: int = 1


def _register(registry, offered, pattern="", *, each=None, **options):
    """`each` makes several cases of one builder: by name, its keywords. Those that `Case` has go there."""

    def register(build):
        for name, keywords in (each or {"": {}}).items():
            own = {key: value for key, value in keywords.items() if key in Case.__dataclass_fields__}
            bound = partial(build, **{key: value for key, value in keywords.items() if key not in own})
            key = f"{build.__name__} {name}".strip()
            assert key not in registry, key
            registry[key] = Case(bound, **{"offered": offered, "pattern": pattern} | options | own)
        return build

    return register


case, near_miss = partial(_register, CASES), partial(_register, NEAR_MISSES)


def tensor(*shape, dtype=WIDE, size=1.0):
    """In a case that trains, it requires a gradient."""
    return constant(*shape, dtype=dtype, size=size).requires_grad_(torch.is_grad_enabled())


def constant(*shape, dtype=WIDE, size=1.0):
    return (torch.randn(*shape) * size).to(dtype)


def weight(*shape, dtype=WIDE, size=1.0):
    return torch.nn.Parameter(constant(*shape, dtype=dtype, size=size), torch.is_grad_enabled())


def npu():
    install_stand_ins()
    import torch_npu

    return torch_npu


def step_of(case):
    """The case's step, between kernels that belong to no pattern. Alignment needs three kernels in a row."""
    torch.manual_seed(0)
    with torch.set_grad_enabled(case.trains):
        run, numbers, last = case.build(), torch.arange(7), tensor(3)

    def step():
        numbers.cumsum(0).cumprod(0)
        with torch.set_grad_enabled(case.trains):
            results = run()
            results = results if isinstance(results, tuple) else (results,)
            for each in results:
                each.detach().flatten()[:1].view(torch.uint8).cummax(0)
            if case.trains:
                # Its gradient kernel shows that the capture trains.
                learning = [each for each in (*results, last.relu()) if each.requires_grad]
                torch.autograd.backward(learning, [torch.randn_like(each) for each in learning])
        numbers.cumprod(0).cumsum(0)

    return step
