"""From a trace to one Capture for each device in it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from pytest_fusionscope.backends.pytorch.events import OPTIONS, Role, Trace, device_kind, read_trace
from pytest_fusionscope.backends.pytorch.kernels import (
    Kernels,
    are_backward,
    on_the_cpu,
    on_the_device,
    step_ids,
)
from pytest_fusionscope.backends.pytorch.operands import TENSOR_LIST
from pytest_fusionscope.backends.pytorch.signatures import Signature, list_dtype, signature_of
from pytest_fusionscope.backends.pytorch.stacks import stacks_of
from pytest_fusionscope.backends.pytorch.trace_file import EXPORT
from pytest_fusionscope.base.collected import collected_beside
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.findings import Finding, warning
from pytest_fusionscope.base.progress import Progress
from pytest_fusionscope.base.vocabulary import OpFamily
from pytest_fusionscope.capture.backend import Backend
from pytest_fusionscope.capture.families import FAMILIES, Strangers, in_families
from pytest_fusionscope.capture.model import Capture
from pytest_fusionscope.capture.sources import Source
from pytest_fusionscope.capture.step_ids import skipped_steps, with_steps_filled
from pytest_fusionscope.capture.table import Integers, KernelTable, Labels
from pytest_fusionscope.catalogue.extensions import Catalogue
from pytest_fusionscope.catalogue.operators import stem

# It ends the operator of a kernel that only serves the main kernel of its call.
HELPER = "Helper"
COMPILED = "CompiledRegion"
_COLLECTIVE = re.compile(r"(?:void )?[nr]ccl(?:Dev)?Kernel_?([A-Za-z]*)|gloo:(\w+)")
# Of an operator, which reports repeat. The kernel's own name stays whole.
_LONGEST_NAME = 100
# Of a step's CPU time. With memory that is reused, the operating system takes a percent or two.
_MUCH_SYSTEM_TIME = 0.15
_CELLS = ("input_shapes", "input_dtypes", "output_shapes", "output_dtypes")
# How many operators on each side are asked for the dtype of a list.
_NEIGHBOURS = 6


def load_trace(
    source: Source, catalogue: Catalogue, progress: Progress, backend_for: Callable[[str], Backend]
) -> list[Capture]:
    trace = read_trace(source.files[0], progress)
    device = _device(trace, source)
    kernels = on_the_cpu(trace) if device == "cpu" else on_the_device(trace)
    table, op, family = _table(trace, kernels, catalogue, is_cpu=device == "cpu")
    numbers = table.number("device")
    parts = {source.id: np.arange(len(table))}
    if len(used := np.unique(numbers)) > 1:
        parts = {f"{source.id}/device_{number:.0f}": np.flatnonzero(numbers == number) for number in used}
    captures = [
        _capture(backend_for(device), name, source, table.take(rows), op.take(rows), family.take(rows))
        for name, rows in parts.items()
    ]
    # A trace from before 2023 states no options.
    options = {name: str(name in trace.options) for name in OPTIONS if trace.options}
    ranks = [trace.rank] if len(used) < 2 else used.astype(int).tolist()
    return [
        replace(each, rank=rank, profiled_with=options) for each, rank in zip(captures, ranks, strict=True)
    ]


def _device(trace: Trace, source: Source) -> str:
    path, launches = source.files[0], trace.events[Role.LAUNCH]
    if len(trace.events[Role.DEVICE].what):
        calls = (trace.descriptions[what].name for what in np.unique(launches.what).tolist())
        is_amd = any(call.startswith("hip") for call in calls)
        return "rocm" if is_amd or any(gpu.get("warpSize") == 64 for gpu in trace.devices) else "cuda"
    if not any(len(trace.events[role].what) for role in (Role.OPERATOR, Role.CUSTOM, Role.COMPILED)):
        raise FusionscopeError(
            f"{path}: it has no device events, and no operator that computes; profile a step with "
            f"activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA], and {EXPORT}"
        )
    collected = collected_beside(path)
    if (len(launches.what) or trace.devices) and not (collected and collected.device == "cpu"):
        raise FusionscopeError(
            f"{path}: it has no device events, though its machine has a GPU, so its operators may only have "
            "launched the work; add ProfilerActivity.CUDA to the profiler's activities, or use collect() "
            "for a model that runs on the CPU"
        )
    return "cpu"


def _table(
    trace: Trace, kernels: Kernels, catalogue: Catalogue, *, is_cpu: bool
) -> tuple[KernelTable, Labels, Labels]:
    """Rows are numbered in order of start."""
    events, described = kernels.events, trace.descriptions
    order = np.lexsort((events.lane, events.start_ns))
    what, lane, operator = events.what[order], events.lane[order], kernels.operator[order]
    is_helper = kernels.is_helper[order]
    keys = (operator + 1) * len(described) + what
    _, firsts, group = np.unique(2 * keys + is_helper, return_index=True, return_inverse=True)
    rows = [_row(trace, catalogue, what[at], operator[at], is_helper[at]) for at in firsts.tolist()]
    endings = [signature.flags for signature, _ in rows]
    names = Labels.of(
        (described[code].name + end for code, end in zip(what[firsts], endings, strict=True)), group
    )
    group = _with_list_dtypes(trace, rows, group, operator, is_helper)
    cells = zip(*(signature.cells() for signature, _ in rows), strict=True)
    texts = {column: Labels.of(values, group) for column, values in zip(_CELLS, cells, strict=True)}
    used, what = np.unique(what, return_inverse=True)
    texts["name"] = names
    texts["core"] = Labels.of(
        ("cpu" if is_cpu else device_kind(described[code]) for code in used.tolist()), what
    )
    texts["stream"] = Labels.of((str(tid).removeprefix("stream ") for _, tid in trace.lanes), lane)
    texts["graph"] = Labels(kernels.is_replayed[order].astype(np.int8), ["", "replayed"])
    texts["stack"] = stacks_of(trace, kernels).take(order)
    devices = [float(pid) if isinstance(pid, int) and not is_cpu else 0.0 for pid, _ in trace.lanes]
    numbers = {
        "duration_us": (events.end_ns - events.start_ns)[order] / 1000,
        "step": step_ids(trace, kernels.launches)[order],
        "device": np.array(devices)[lane],
        "backward": are_backward(trace, kernels.launches)[order],
    }
    table = KernelTable(
        np.arange(len(order)), events.start_ns[order] + trace.origin_ns % 2**62, texts, numbers
    )
    families = np.array([FAMILIES.index(family) for _, family in rows], np.int8)
    return table, Labels.of((signature.op for signature, _ in rows), group), Labels(families[group], FAMILIES)


def _row(
    trace: Trace, catalogue: Catalogue, what: int, operator: int, is_helper: bool
) -> tuple[Signature, OpFamily]:
    event = trace.descriptions[what]
    if collective := _COLLECTIVE.match(event.name):
        words = (collective[1] or collective[2] or "Collective").split("_")
        return Signature("".join(word[:1].upper() + word[1:] for word in words)), OpFamily.COMMUNICATION
    if "memset" in event.category.lower() and (is_helper or operator < 0):
        return Signature("MemSet"), OpFamily.OTHER
    if operator < 0 and "memcpy" in event.category.lower():
        return Signature("".join(event.name.split()[:2]) or "Memcpy"), OpFamily.OTHER
    if operator < 0 and event.category.lower() != "kernel":
        return Signature(COMPILED), OpFamily.FUSED
    call = trace.descriptions[operator] if operator >= 0 else event
    signature = signature_of(call) if operator >= 0 else Signature(_without_parameters(event.name))
    if is_helper:
        return Signature(signature.op + HELPER), OpFamily.OTHER
    if not call.name.startswith("aten::"):  # its name is its author's, and proves nothing
        return signature, catalogue.added_families.get(stem(signature.op), OpFamily.UNKNOWN)
    family = catalogue.family(signature.op)
    return signature, OpFamily.OTHER if family in (OpFamily.UNKNOWN, OpFamily.COMMUNICATION) else family


def _without_parameters(name: str) -> str:
    """Of a C++ kernel, whose template and function parameters may run to thousands of characters."""
    bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[<(]", bare)[0].strip()[:_LONGEST_NAME] or "unnamed"


def _with_list_dtypes(
    trace: Trace,
    rows: list[tuple[Signature, OpFamily]],
    group: Integers,
    operator: Integers,
    is_helper: np.ndarray,
) -> Integers:
    """Adds a row for each dtype that a call on a list of tensors turns out to have."""
    takes_a_list = np.array([TENSOR_LIST.encode() in event.types for event in trace.descriptions] + [False])
    mains = np.flatnonzero((operator >= 0) & ~is_helper)
    codes = group[mains].tolist()
    known: dict[tuple[int, ...], int] = {}
    for at in np.flatnonzero(takes_a_list[operator[mains]]).tolist():
        earlier, later = codes[max(0, at - _NEIGHBOURS) : at][::-1], codes[at + 1 : at + 1 + _NEIGHBOURS]
        if (setting := (codes[at], len(earlier), *earlier, *later)) not in known:
            signature, family = rows[codes[at]]
            dtype = list_dtype(
                signature, [rows[code][0] for code in later], [rows[code][0] for code in earlier]
            )
            known[setting] = len(rows)
            rows.append((signature_of(trace.descriptions[operator[mains[at]]], dtype), family))
        codes[at] = known[setting]
    group[mains] = codes
    return group


def _capture(
    backend: Backend, name: str, source: Source, table: KernelTable, op: Labels, family: Labels
) -> Capture:
    table, filled = with_steps_filled(table)
    communication, nothing = in_families(family, OpFamily.COMMUNICATION), np.zeros(len(table), bool)
    is_unknown = in_families(family, OpFamily.UNKNOWN)
    findings = (*_doubts(table, is_unknown), *_page_faults(backend, source), *filled, *skipped_steps(table))
    strangers = Strangers(uses_cube=nothing, opaque=is_unknown)
    files = source.root, source.files
    return Capture(
        backend, name, *files, table, op, family, communication, nothing, nothing, findings, strangers
    )


def _doubts(table: KernelTable, is_unknown: np.ndarray) -> Iterator[Finding]:
    shapes = table.text("input_shapes")
    if not shapes.where(map(bool, shapes.values)).any():
        yield warning(
            "no-shapes",
            "no tensor shapes are recorded, so only known patterns are planned; "
            "profile with record_shapes=True",
        )
    step, duration_us = table.number("step"), table.number("duration_us")
    counts = np.isnan(step).all() | ~np.isnan(step)
    unknown_us, all_us = duration_us[counts & is_unknown].sum(), duration_us[counts].sum()
    if unknown_us > all_us / 2:
        yield warning(
            "no-operators",
            f"{unknown_us / all_us:.0%} of the time is in kernels that no ATen operator launched, as in a "
            "graph's replay or compiled code, so nothing is planned for them; profile an eager step with "
            "ProfilerActivity.CPU to see its operators",
        )


def _page_faults(backend: Backend, source: Source) -> Iterator[Finding]:
    collected = collected_beside(source.files[0])
    if backend.is_the_host and collected and collected.system_share >= _MUCH_SYSTEM_TIME:
        yield warning(
            "page-faults",
            f"the operating system took {collected.system_share:.0%} of the step's CPU time, most likely to "
            "give large tensors new pages, so savings may be far from the estimates. Collect again under an "
            "allocator that reuses memory, as with LD_PRELOAD=libtcmalloc_minimal.so.4",
        )
