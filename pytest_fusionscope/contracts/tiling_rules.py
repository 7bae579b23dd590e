"""What one plan must satisfy. Each rule yields codes and messages."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from pytest_fusionscope.contracts.tiling_plan import Plan, Platform, Route, Write

Problems = Iterator[tuple[str, str]]


def check_plan(plan: Plan, platform: Platform, route: Route | None) -> Problems:
    for rule in (_launch, _ownership, _capacity, _writes_are_sound, _overlaps, _cache_lines, _scratch):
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
            write.kind not in ("dma", "scalar", "atomic")
            or not 0 <= write.core < plan.launched_cores
            or min(write.start, write.size) < 0
        ):
            kinds = "kind 'dma', 'scalar' or 'atomic'"
            yield "bad-write", f"{write} needs a launched core, {kinds}, and no negative range"
            return


def _clash(writes: Iterable[Write], unit: int) -> tuple[Write, Write, int] | None:
    """Two cores' writes that touch one unit of so many bytes, and that unit. Atomic adds may meet."""
    # The last unit that each core has reached, with atomic adds and without.
    reached: dict[tuple[int, bool], tuple[int, Write]] = {}
    for write in sorted((each for each in writes if each.size > 0), key=lambda each: each.start):
        first, last = write.start // unit, (write.start + write.size - 1) // unit
        atomic = write.kind == "atomic"
        reached = {key: entry for key, entry in reached.items() if entry[0] >= first}
        for (core, also_atomic), (_, earlier) in reached.items():
            if core != write.core and not (atomic and also_atomic):
                return earlier, write, first
        if last > reached.get((write.core, atomic), (-1,))[0]:
            reached[write.core, atomic] = last, write
    return None


def _overlaps(plan: Plan, platform: Platform) -> Problems:
    """Nothing orders two cores between barriers, so either value may stay."""
    groups = defaultdict(list)
    for write in plan.writes:
        groups[write.tensor, write.phase].append(write)
    for (tensor, phase), writes in groups.items():
        if clash := _clash(writes, 1):
            one, other, start = clash
            end = min(one.start + one.size, other.start + other.size) - 1
            yield (
                "overlapping-writes",
                f"cores {one.core} and {other.core} both write bytes {start:,} to {end:,} of {tensor} in "
                f"phase {phase}; give each byte one core, or declare atomic adds as kind 'atomic'",
            )


def _cache_lines(plan: Plan, platform: Platform) -> Problems:
    """A scalar store goes through the core's cache, which writes the whole line back over its neighbour's."""
    groups = defaultdict(list)
    for write in plan.writes:
        if write.kind == "scalar":
            groups[write.tensor].append(write)
    for tensor, writes in groups.items():
        if clash := _clash(writes, platform.cache_line_bytes):
            one, other, line = clash
            message = (
                f"cores {one.core} and {other.core} make scalar stores into cache line {line} of {tensor}"
            )
            yield "shared-cache-line", f"{message}; use DMA, or let one core write the line"


def _scratch(plan: Plan, platform: Platform) -> Problems:
    for scratch in plan.scratch:
        # An atomic add keeps what was there.
        stores = (w for w in plan.writes if w.tensor == scratch.tensor and w.kind != "atomic")
        later = (w for w in stores if w.phase > scratch.last_phase)
        restored = scratch.start
        for write in sorted(later, key=lambda each: each.start):
            if write.start <= restored:
                restored = max(restored, write.start + write.size)
        if restored < scratch.start + scratch.size:
            message = f"byte {restored:,} of {scratch.tensor} is scratch until phase {scratch.last_phase}"
            yield "scratch-not-recomputed", f"{message}, and no later phase writes it"
