"""Judge a solution to a task by the steps that KernelBench's evaluation takes, on the CPU.

    python benchmarks/task_loading.py TASK.py SOLUTION.py

The steps are those of `eval_kernel_against_ref` in its src/kernelbench/eval.py, at commit 423217d. The
solution defines `ModelNew`.
"""

from __future__ import annotations

import sys
from pathlib import Path

import torch


def as_kernelbench_does(problem: str, solution: str, precision=torch.float32, trials=3) -> bool:
    # A problem is run from its text, so it has no file and no module name.
    names: dict = {}
    exec(problem, names)
    torch.manual_seed(42)
    arguments = names["get_init_inputs"]()
    with torch.no_grad():
        model = names["Model"](*arguments).to(dtype=precision)
        exec(solution, names)
        rival = names["ModelNew"](*arguments).to(dtype=precision)
        for trial in range(trials):
            torch.manual_seed(trial)
            inputs = [each.to(dtype=precision) for each in names["get_inputs"]()]
            wanted, got = model(*inputs), rival(*inputs)
            tolerance = 1e-4 if precision == torch.float32 else 1e-2
            if wanted.shape != got.shape or not torch.allclose(wanted, got, tolerance, tolerance):
                return False
    return True


if __name__ == "__main__":
    print("right" if as_kernelbench_does(*(Path(each).read_text() for each in sys.argv[1:3])) else "wrong")
