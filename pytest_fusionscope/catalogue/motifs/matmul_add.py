"""A MatMul with an Add after it, as torch.addmm takes them."""

from __future__ import annotations

from pytest_fusionscope.catalogue.motifs.linear import linear_operands
from pytest_fusionscope.catalogue.operands import (
    Need,
    Operands,
)
from pytest_fusionscope.catalogue.ready_made import Motif
from pytest_fusionscope.catalogue.snippets import Draft, called
from pytest_fusionscope.catalogue.structure import (
    Value,
    add,
    either,
    op,
    scale,
)

MATMUL, ADDEND = op("@matmul").named("matmul"), Value("addend")


def _is_plain(m: Operands) -> bool:
    return m.has("matmul", "plain_matmul") and len(m.inputs("matmul")[0].shape or ()) == 2


def has_no_bias(m: Operands) -> bool:
    return len(m.inputs("matmul")) < 3


def adds_a_bias(m: Operands) -> bool:
    return m.size("addend") == m.width("addend") == m.width("result")


def _is_the_matmuls_bias(m: Operands) -> bool:
    """The product may be split into heads, or its rows merged, before the Add."""
    return adds_a_bias(m) and m.width("result") == m.width("matmul") and m.size("result") == m.size("matmul")


PLAIN_MATMUL = Need(_is_plain, "the MatMul must be a plain 2-D one", "the MatMul is not a plain 2-D one")
MATMUL_ADD = Motif("MatMul+Add", (add(either(scale(MATMUL).named("alpha"), MATMUL), ADDEND),))


def write_addmm(m: Operands, s: Draft) -> str:
    linear, total = linear_operands(m["matmul"], s), m["result"]
    alpha = m["alpha"].factor if m.has("alpha") else 1
    beta: float | None = 1
    if "axpy" in total.words:  # torch.add scales its second operand
        factor = total.argument("alpha")
        if factor is None:
            alpha = beta = None
        elif total.read(1).name == "addend":
            beta = factor
        else:
            alpha = alpha and alpha * factor
    keywords = {
        name: None if value == 1 else s.number(name, value, f"the whole factor of the {what}, or 1")
        for name, value, what in (("beta", beta, "addend"), ("alpha", alpha, "product"))
    }
    name = "bias" if m["addend"].shape is None or adds_a_bias(m) else "addend"
    addend = s.take(name, m["addend"], m["matmul"].dtype)
    if m["addend"].shape and name == "addend" and m.width("addend") != m.width("matmul"):
        addend += ".reshape(len(x), -1)"
    elif len(m["addend"].shape or ()) > 2:
        addend += ".flatten(0, -2)"
    s.give("y", total, m["matmul"].dtype)
    return f"{linear.comment}y = {called('torch.addmm', addend, 'x', linear.weight, **keywords)}"


ADDMM_NEEDS = (
    PLAIN_MATMUL,
    Need(has_no_bias, "the MatMul must have no bias yet", "the MatMul has a bias already"),
    Need(
        lambda m: _is_the_matmuls_bias(m) or m.size("addend") == m.size("matmul"),
        "the addend must be a bias, or as large as the product",
        "the addend is neither a bias nor as large as the product",
    ),
    Need(
        lambda m: m.dtype("addend") == m.dtype("matmul") == m.dtype("result"),
        "all operands must have one dtype",
        "the Add takes another dtype",
    ),
)
