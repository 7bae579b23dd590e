"""A case past 2**31 elements, where 32-bit offsets wrap.

No reference could run at that size in float64. So the inputs repeat a block of rows, and each block of a
result must be the reference's result for one.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pytest_fusionscope.contracts import memory
from pytest_fusionscope.contracts.comparison import Expected, Findings, Standard
from pytest_fusionscope.contracts.operands import Case, Operand, to_device, to_numpy, widened
from pytest_fusionscope.contracts.oracles import Oracle
from pytest_fusionscope.contracts.outcomes import Kernel, results_of
from pytest_fusionscope.contracts.references import Array

ELEMENTS = 2**31
NAME = "past 2**31 elements"
HINT = "a 32-bit offset that wraps. Cast the row or program id to int64 before multiplying it by a stride"
# Elements compared at a time.
_CHUNK = 2**24


class CannotRun(Exception):
    """The reason why there is no large case."""


@dataclass(frozen=True)
class LargeCase:
    # The answers for one block.
    block: Expected
    # The inputs that repeat, and the results that then repeat too.
    inputs: frozenset[str]
    outputs: tuple[int, ...]

    @classmethod
    def of(cls, oracle: Oracle, given: Expected) -> LargeCase:
        if given.written:
            raise CannotRun("the reference writes in place, so its rows cannot be repeated")
        for names in _having_rows(given.case):
            try:
                # Three unlike copies, so that an offset which wraps by a power of two lands on other values.
                block = Expected(oracle, _tripled(given.case, names, shift=1))
                thrice = oracle.exact(_tripled(block.case, names, shift=0)).results
            except Exception:
                continue
            if outputs := tuple(
                n for n, each in enumerate(thrice) if _repeats(block.exact.get(f"output {n}"), each)
            ):
                return cls(block, names, outputs)
        raise CannotRun("no result of the reference grows row by row with the inputs' first axis")

    def check(self, kernel: Kernel, device: str | None, standard: Standard) -> Findings:
        """What the kernel raises is passed on."""
        case = self.block.case.on(device) if device else self.block.case
        repeated = [each.values for each in case.operands if each.name in self.inputs]
        blocks = ELEMENTS // max(each.size for each in repeated) + 2
        needed = blocks * sum(each.nbytes for each in (*repeated, *map(self._own, self.outputs)))
        free = memory.free_bytes(case.main.device)
        if free is not None and needed > free:
            raise CannotRun(
                f"it needs {needed / 2**30:.1f} GiB of memory, and {free / 2**30:.1f} GiB are free"
            )

        def placed(operand: Operand) -> Any:
            tensor = to_device(operand.values.copy(), operand.device)
            if operand.name not in self.inputs:
                return tensor
            counts = (blocks, *[1] * (tensor.ndim - 1))
            return tensor.repeat(counts) if operand.device else np.tile(tensor, counts)

        with np.errstate(all="ignore"), memory.within_free_memory(case.main.device):
            results = results_of(kernel(*case.filled(placed)))
        findings = Findings()
        for n in range(len(self.block.outcome.results)):
            if n in self.outputs:
                self._compare(n, results[n] if n < len(results) else None, blocks, standard, findings)
            else:
                findings.notes.append(
                    f"case {NAME!r}: output {n} is not made row by row, and was not compared"
                )
        return findings

    def _own(self, n: int) -> Array:
        return self.block.own[f"output {n}"]

    def _compare(self, n: int, result: Any, blocks: int, standard: Standard, findings: Findings) -> None:
        rows, *rest = self._own(n).shape
        if (shape := list(getattr(result, "shape", ()))) != [blocks * rows, *rest]:
            findings.faults.append(
                f"case {NAME!r}, output {n}: got {shape}, expected {[blocks * rows, *rest]}"
            )
            return
        for start in dict.fromkeys((0, _least_like_the_first(result, rows) * rows)):
            got = to_numpy(result[start : start + rows])
            name = f"{NAME}, in the rows from {start:,}"
            self.block.compare_values(name, f"output {n}", got, standard, findings, given=False)


def _having_rows(case: Case) -> Iterator[frozenset[str]]:
    """A weight may be as long as there are rows, by chance."""
    main = case.main
    alike = [each for each in case.operands if main.shape and each.shape[:1] == main.shape[:1]]
    ways = (alike, [each for each in alike if len(each.shape) == len(main.shape)], alike and [main])
    yield from dict.fromkeys(frozenset(each.name for each in way) for way in ways if way)


def _tripled(case: Case, names: frozenset[str], shift: int) -> Case:
    def change(operand: Operand) -> Operand:
        values = operand.values
        if operand.name in names:
            values = np.concatenate([np.roll(values, n * shift if operand.is_data else 0) for n in range(3)])
        return Operand(operand.name, values, operand.device)

    return case.changed(change)


def _repeats(once: Array | None, thrice: Array | None) -> bool:
    if once is None or thrice is None or not once.ndim or not once.size:
        return False
    wanted = np.concatenate([widened(once)] * 3)
    return thrice.shape == wanted.shape and bool(np.allclose(widened(thrice), wanted, equal_nan=True))


def _least_like_the_first(result: Any, rows: int) -> int:
    first = to_numpy(result[:rows]).ravel()
    step, worst, found = max(_CHUNK // first.size, 1), 0.0, 0
    for start in range(0, len(result) // rows, step):
        chunk = to_numpy(result[start * rows : (start + step) * rows]).reshape(-1, first.size)
        unlike = np.flatnonzero((chunk.view(np.uint8) != first.view(np.uint8)).any(axis=1))
        if len(unlike):
            mine, theirs = widened(chunk[unlike]), widened(first)
            with np.errstate(invalid="ignore"):
                same = (mine == theirs) | (np.isnan(mine) & np.isnan(theirs))
                apart = np.nan_to_num(np.where(same, 0.0, np.abs(mine - theirs)), nan=np.inf).max(axis=1)
            if apart.max() > worst:
                worst, found = apart.max(), start + int(unlike[apart.argmax()])
    return found
