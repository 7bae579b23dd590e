"""What comes after a review that passes: a guard to paste, and the next items of the plan."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.pipeline import work_out
from pytest_fusionscope.base.text import literal
from pytest_fusionscope.base.verdicts import Verdict
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.review.comparison import Compared
from pytest_fusionscope.review.results import Comparison, NextItem, Review
from pytest_fusionscope.review.unfused_sites import Searcher

_NEXT_ITEMS = 3


def engaged_assertion(searcher: Searcher, op: str) -> str:
    """The strictest that holds today."""
    if searcher.knows_unfused(op) and not searcher.unfused(op):
        return f"assert_engaged({literal(op)})"
    calls = searcher.most_calls(op)
    return f"assert_engaged({literal(op)}, everywhere=False{f', at_least={calls}' * (calls > 1)})"


def followed_up(compared: Compared, configuration: Configuration) -> Comparison:
    comparison = compared.comparison
    if not comparison.sound:
        return comparison
    capture: Capture = compared.stage.pairing.captures(1)[compared.step.view.captures[1][0]]
    searcher = Searcher(capture, configuration)
    confirmed = [review for review in compared.stage.reviews if review.verdict is Verdict.CONFIRMED]
    assertions = dict.fromkeys(each for review in confirmed for each in _assertions(review, searcher))
    lines = ["def test_stays_fast(fusion_guard):"]
    if len(compared.stages) > 1:
        lines.insert(0, f"@pytest.mark.fusion_guard(capture={literal(capture.id)})")
    lines += [f"    fusion_guard.{each}" for each in assertions]
    lines.append("    fusion_guard.assert_no_regression()  # record it with --fusion-update")
    plan = work_out(capture, configuration).analysis.plan[:_NEXT_ITEMS]
    items = tuple(NextItem(title=item.title, saved_us=item.saved_us) for item in plan)
    return replace(comparison, guard="\n".join(lines) + "\n", next_items=items)


def _assertions(review: Review, searcher: Searcher) -> Iterator[str]:
    if review.fused and len(review.fused) < len(review.replaced) and review.after:
        brought = [kernel for kernel in review.after.kernels if kernel.op not in review.replaced]
        if brought:
            yield engaged_assertion(searcher, max(brought, key=lambda kernel: kernel.duration_us).op)
    elif not review.fused and searcher.can_name(review.replaced):
        staying = searcher.most_in_a_step(searcher.chain(review.replaced))
        yield f"assert_absent({literal('+'.join(review.replaced))}{f', at_most={staying}' * bool(staying)})"
