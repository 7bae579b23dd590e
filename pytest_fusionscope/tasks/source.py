"""A variant as the text of its file. What came from a capture or a recording stays text in it."""

from __future__ import annotations

import ast
import dataclasses
import json
import re
import textwrap
from collections.abc import Collection, Iterator, Sequence

from pytest_fusionscope import tasks
from pytest_fusionscope.analysis.items import Item, TensorType
from pytest_fusionscope.base.tensors import torch_name
from pytest_fusionscope.base.text import printable
from pytest_fusionscope.base.vocabulary import ItemKind
from pytest_fusionscope.catalogue.snippets import literal, variables
from pytest_fusionscope.tasks.bindings import is_an_optimiser
from pytest_fusionscope.tasks.cases import Input
from pytest_fusionscope.tasks.code import listed
from pytest_fusionscope.tasks.contents import Contents
from pytest_fusionscope.tasks.functions import Function
from pytest_fusionscope.tasks.rolling import Lists
from pytest_fusionscope.tasks.variants import Variant, Weighed
from pytest_fusionscope.tasks.wrapping import WIDTH, wrapped

_HARNESS = """\
def get_inputs(case=0, device="cpu"):
    return CASES[case].tensors(device)"""
_MODEL = '''\
class Model(torch.nn.Module):
    """The reference, as KernelBench takes a problem."""

    def forward(self, {parameters}):
        return reference({parameters})


def get_init_inputs():
    return []'''
_FOR_EACH_CASE = """\
{skip}@pytest.mark.parametrize("case", range(len(CASES)))
def test_{name}(fusion_task, case):
    fusion_task.assert_{name}(candidate, reference, CASES[case]{options})"""
_HAZARDS = '''\
{skip}def test_hazards(fusion_task):
    """Tails, long rows, views and the other inputs that real kernels get wrong."""
    fusion_task.assert_hazards(candidate, reference, CASES[0])'''
_TAKES_AN_EPSILON = re.compile(r"(rms|layer|group|deep)_?norm")
_MAGNITUDES = '''\
{skip}def test_magnitudes(fusion_task):
    """An epsilon shows only on small values."""
    fusion_task.assert_hazards(candidate, reference, CASES[0], only=["magnitudes"])'''
_NOT_TIMED = """\
@pytest.mark.skip(
    reason="a case is one parameter, and a fused optimiser gains by taking all; time it in the model"
)
"""
_SPEED = """\
def test_speed(fusion_task):
    fusion_task.assert_faster(candidate, reference, CASES, ESTIMATE_US{options})"""


def task_source(
    item: Item, variant: Variant, share: float, others: Sequence[str], libraries: Collection[str]
) -> str:
    """`share` is the variant's part of the item's time, and `others` are the files of the other variants."""
    reference = variant.reference or _unwritten("reference", ("*inputs",), _no_reference(variant))
    candidate = variant.candidate or (_unwritten("candidate", reference.parameters, _no_candidate(variant)),)
    estimate = f"ESTIMATE_US = {_rounded(item.likely_us * share)}"
    cases = "\n".join(
        ["CASES = [", *(textwrap.indent(_case(each, variant.lists), "    ") for each in variant.cases), "]"]
    )
    parts = [
        f"# What the plan expects a step to gain on the device.\n{estimate}\n\n{cases}",
        _HARNESS,
        reference.source,
        *variant.definitions,
        *(each.source for each in candidate),
        wrapped(_MODEL.format(parameters=listed(reference.parameters))),
        *_tests(item, variant),
    ]
    code = "\n\n\n".join(parts)
    return f"{_docstring(item, variant, share, others)}\n\n{_imports(code, libraries)}\n\n{code}\n"


def _rounded(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _filled(text: str, prefix: str = "", further: str | None = None) -> str:
    indents = {"initial_indent": prefix, "subsequent_indent": prefix if further is None else further}
    return textwrap.TextWrapper(WIDTH - 4, break_on_hyphens=False, **indents).fill(printable(text))  # type: ignore[arg-type]


def _docstring(item: Item, variant: Variant, share: float, others: Sequence[str]) -> str:
    outlines = [
        each.proposal.outline() for each in sorted(variant.occurrences, key=lambda each: -each.time_us)
    ]
    low, high = (_rounded(each * share) for each in item.saved_us)
    facts = [
        f"Its kernels take {_rounded(item.members_us * share)} us a step.",
        f"The plan expects to save {low if low == high else f'{low} to {high}'} us of that,",
        f"and up to {_rounded(item.host_us * share)} us on the host.",
    ]
    if function := outlines[0].function:
        module = outlines[0].place.module
        facts.append(f"It is in {function}{f', as in {module}' if module else ''}.")
    notes = list(variant.notes)
    snippet = variant.occurrences[0].snippet
    if snippet and snippet.release:
        notes.append(f"The candidate needs {snippet.release.described} or later.")
    if others:
        notes.append(f"The item's other sites need other code, which is in {listed(others)}.")
    paragraphs = [_filled(f"{item.title}."), _filled(" ".join(facts)), *map(_filled, notes)]
    if conditions := dict.fromkeys(text for outline in outlines for text in outline.conditions):
        paragraphs.append(
            "\n".join(["Check before you edit the model:", *(_filled(c, "- ", "  ") for c in conditions)])
        )
    paragraphs.append(
        "Run pytest on this file to check the candidate, and add --fusion-device=DEVICE to time it."
    )
    text = "\n\n".join(paragraphs).replace("\\", "\\\\").replace('""', '"\\"')
    return f'"""{text}\n"""'


def _imports(code: str, libraries: Collection[str]) -> str:
    read = variables(code, ast.Load)
    vendors = [
        name for name in libraries if name in read or re.search(rf"^ *from {name}\.", code, re.MULTILINE)
    ]
    # An operator is registered by the vendor's first package.
    is_needed = re.search(r"torch\.ops\.(?!aten\.)", code)
    lines = ["import pytest", "import torch"]
    lines += ["import torch.nn.functional as F"] if "F" in read else []
    lines += ["", "# isort: split"]
    lines += ["from pytest_fusionscope.api import import_vendor"] if vendors or is_needed else []
    lines.append(
        f"from pytest_fusionscope.tasks import {listed(name for name in tasks.__all__ if name in read)}"
    )
    if vendors or is_needed:
        lines += ["", "# The real package if that imports, and otherwise its stand-ins."]
        lines += [f'{name} = import_vendor("{name}")' for name in vendors or list(libraries)[:1]]
    return "\n".join(lines)


def _case(weighed: Weighed, lists: Lists) -> str:
    lines, inputs = [f"calls={weighed.case.calls:.6g},"], weighed.case.inputs
    list_of = {each: name for name, names in lists.items() for each in names}
    for name in dict.fromkeys(list_of.get(name, name) for name in inputs):
        text = _list([inputs[each] for each in lists[name]]) if name in lists else _input(inputs[name])
        lines.append(f"{name}={text},")
    if weighed.outputs:
        lines.append(_filled(f"It gives {listed(map(_described, weighed.outputs))}.", "# "))
    return "\n".join(["Case(", wrapped(textwrap.indent("\n".join(lines), "    ")), "),"])


def _described(tensor: TensorType) -> str:
    dtype = torch_name(tensor.dtype or "") or tensor.dtype
    return f"{dtype} {'of unknown shape' if tensor.shape is None else list(tensor.shape)}"


def _list(tensors: Sequence[Input]) -> str:
    kinds = {_input(each, "shape") for each in tensors}
    if len(kinds) > 1:
        return f"[{listed(map(_input, tensors))}]"
    # A line is broken only at these spaces, between two shapes.
    shapes = ", ".join(repr(tuple(each.shape)).replace(" ", "~") for each in tensors)
    rows = textwrap.fill(f"{shapes},", WIDTH - 8, initial_indent=" " * 8, subsequent_indent=" " * 8)
    return f"[\n    {kinds.pop()}\n    for shape in [\n{rows.replace('~', ' ')}\n    ]\n]"


def _input(tensor: Input, shape: str = "") -> str:
    arguments = [shape or repr(tuple(tensor.shape)), str(tensor.dtype)]
    arguments += [_contents(tensor.contents)] if tensor.contents else []
    arguments += [f"strides={tuple(tensor.strides)!r}"] if tensor.strides else []
    arguments += ["requires_grad=True"] if tensor.requires_grad else []
    return f"Input({listed(arguments)})"


def _contents(contents: Contents) -> str:
    arguments = []
    for field in dataclasses.fields(contents):  # type: ignore[arg-type]
        value = getattr(contents, field.name)
        if field.default is dataclasses.MISSING or field.name in ("one", "other"):
            arguments.append(literal(value))
        elif value != field.default:
            arguments.append(f"{field.name}={literal(value)}")
    return f"{type(contents).__name__}({listed(arguments)})"


def _unwritten(name: str, parameters: tuple[str, ...], comment: str) -> Function:
    return Function(name, parameters, f"{comment}\nraise NotImplementedError")


def _no_reference(variant: Variant) -> str:
    kernels = " + ".join(variant.occurrences[0].proposal.ops)
    text = (
        f"There is no reference, since {variant.no_reference}. You can also write one here. The "
        f"inputs are the operands of the kernels {kernels}. A capture does not show their strides, "
        "the range of their indices or which need gradients, and may list one tensor twice."
    )
    return _filled(text, "# ")


def _no_candidate(variant: Variant) -> str:
    snippet = variant.occurrences[0].snippet
    if snippet is None:
        text = "Write your kernel here. The tests skip until you do."
        if variant.cases[0].case.trains:
            text += " The step trains, so wrap it in a torch.autograd.Function."
        return _filled(text, "# ")
    reason = variant.no_candidate or "only a recording says which input each of its variables is"
    lines = [_filled(f"The plan's snippet is below. It cannot run yet, since {reason}.", "# "), "#"]
    return "\n".join([*lines, *(f"# {printable(line)}".rstrip() for line in snippet.text.splitlines())])


def _skipping(reason: str) -> str:
    pieces = textwrap.wrap(reason, WIDTH - 16, drop_whitespace=False)
    text = "\n    ".join(json.dumps(piece) for piece in pieces)
    return reason and f"@pytest.mark.skip(\n    reason={text}\n)\n"


def _tests(item: Item, variant: Variant) -> Iterator[str]:
    skip = _skipping(variant.no_comparison)
    snippet = variant.occurrences[0].snippet
    options = ", in_place=True" if snippet and "in place" in snippet.code else ""
    quantised = ", quantised=True" if variant.is_quantised else ""
    yield wrapped(_FOR_EACH_CASE.format(skip=skip, name="values", options=options + quantised))
    if any(each.case.trains for each in variant.cases):
        yield _FOR_EACH_CASE.format(
            skip=skip or _skipping(variant.no_gradient_check), name="gradients", options=options
        )
    if item.kind is ItemKind.BUILD and not quantised:
        yield _HAZARDS.format(skip=skip)
    elif snippet and _TAKES_AN_EPSILON.search(snippet.code) and not (options or quantised):
        yield _MAGNITUDES.format(skip=skip)
    if snippet and is_an_optimiser(snippet):
        yield _NOT_TIMED + _SPEED.format(options="")
    elif item.kind is ItemKind.BUILD:
        yield _SPEED.format(options=", and_compiled=True")
    else:
        yield _SPEED.format(options=", once_a_step=True" if variant.occurrences[0].proposal.keeps_one else "")
