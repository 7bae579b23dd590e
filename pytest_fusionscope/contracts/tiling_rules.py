"""What one plan must satisfy. Each rule yields codes and messages."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from pytest_fusionscope.contracts.tiling_plan import Plan, Platform, Route

Problems = Iterator[tuple[str, str]]


def check_plan(plan: Plan, platform: Platform, route: Route | None) -> Problems:
    for rule in (_launch, _ownership, _capacity, _writes_are_sound, _cache_lines, _scratch):
        yield from rule(plan, platform)
    if route and plan.launched_cores < route.min_busy * platform.cores:
        message = (
            f"only {plan.launched_cores} of {platform.cores} cores run; split each row too, "
            "as rows x subtrees"
        )
        yield "idle-cores", message
    for name in route.buffers if route else ():
        if not plan.buffers.get(name):
            yield (
                "buffer-missing",
                f"route {plan.route} needs the buffer {name!r}, which the plan does not count",
            )


def _launch(plan: Plan, platform: Platform) -> Problems:
    expected = min(platform.cores, plan.tasks)
    if plan.launched_cores != expected:
        yield (
            "launched-cores",
            f"it launches {plan.launched_cores} cores; min({platform.cores} cores, "
            f"{plan.tasks} tasks) is {expected}",
        )
    if plan.stride != plan.launched_cores:
        yield "stride", f"the task stride is {plan.stride}, but {plan.launched_cores} cores are launched"


def _ownership(plan: Plan, platform: Platform) -> Problems:
    if plan.owners is None:
        # The pattern of owners repeats with the stride, so its first turn shows every fault.
        checked = min(plan.tasks, plan.launched_cores + max(plan.stride, 1))
        cores = range(plan.launched_cores)
        owners = Counter(task for core in cores for task in range(core, checked, max(plan.stride, 1)))
    else:
        checked = plan.tasks
        owners = Counter(task for tasks in plan.owners[: plan.launched_cores] for task in tasks)
    wrong = next((task for task in range(checked) if owners[task] != 1), None)
    if wrong is not None:
        yield "task-owners", f"task {wrong} of {plan.tasks} has {owners[wrong]} owners; it needs exactly one"
    if stray := [task for task in owners if not 0 <= task < plan.tasks]:
        yield "task-owners", f"a core runs task {stray[0]}, but there are {plan.tasks} tasks"


def _capacity(plan: Plan, platform: Platform) -> Problems:
    step = platform.buffer_alignment
    sizes = {name: -(-size // step) * step for name, size in plan.buffers.items()}
    parts = " + ".join(f"{name} {size:,}" for name, size in sizes.items())
    if min(sizes.values(), default=0) < 0:
        yield "buffer-size", f"a buffer's size is negative: {parts}"
    if sum(sizes.values()) > platform.buffer_bytes:
        yield (
            "buffer-overflow",
            f"{parts} = {sum(sizes.values()):,} bytes, and the chip holds {platform.buffer_bytes:,}",
        )


def _writes_are_sound(plan: Plan, platform: Platform) -> Problems:
    for write in plan.writes:
        if (
            write.kind not in ("dma", "scalar")
            or not 0 <= write.core < plan.launched_cores
            or min(write.start, write.size) < 0
        ):
            yield "bad-write", f"{write} needs a launched core, kind 'dma' or 'scalar', and no negative range"
            return


def _cache_lines(plan: Plan, platform: Platform) -> Problems:
    """A scalar store goes through the core's cache, which writes the whole line back over its neighbour's."""
    spans = defaultdict(list)
    line = platform.cache_line_bytes
    for write in plan.writes:
        if write.kind == "scalar" and write.size:
            spans[write.tensor].append(
                (write.start // line, (write.start + write.size - 1) // line, write.core)
            )
    for tensor, own in spans.items():
        reach, holder = -1, -1
        for first, last, core in sorted(own):
            if first <= reach and core != holder:
                message = f"cores {holder} and {core} make scalar stores into cache line {first} of {tensor}"
                yield "shared-cache-line", f"{message}; use DMA, or let one core write the line"
                break
            if last > reach:
                reach, holder = last, core


def _scratch(plan: Plan, platform: Platform) -> Problems:
    for scratch in plan.scratch:
        later = (w for w in plan.writes if w.tensor == scratch.tensor and w.phase > scratch.last_phase)
        restored = scratch.start
        for write in sorted(later, key=lambda each: each.start):
            if write.start <= restored:
                restored = max(restored, write.start + write.size)
        if restored < scratch.start + scratch.size:
            message = f"byte {restored:,} of {scratch.tensor} is scratch until phase {scratch.last_phase}"
            yield "scratch-not-recomputed", f"{message}, and no later phase writes it"
