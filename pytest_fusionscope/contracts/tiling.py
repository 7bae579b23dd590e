"""The `fusion_tiling` fixture."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from pytest_fusionscope.base.domain import Domain
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.contracts.tiling_plan import Plan, Platform, Route, Scratch, Write
from pytest_fusionscope.contracts.tiling_rules import Problems, check_plan

MAX_SHAPES = 100_000
INT32_MAX = 2**31 - 1
Shape = dict[str, Any]
Planner = Callable[..., Plan]


class Violation(NamedTuple):
    code: str
    shape: Shape
    message: str


@dataclass(frozen=True)
class TilingReport:
    shapes: tuple[Shape, ...]
    violations: tuple[Violation, ...]
    # Each shape that leaves cores idle, with its route and how many.
    idle_cores: tuple[tuple[Shape, str, int], ...]
    # Each shape with a byte offset that an int32 cannot hold, with the tensor and its last offset.
    large_offsets: tuple[tuple[Shape, str, int], ...]

    def __str__(self) -> str:
        lines = [f"{len(self.shapes)} shapes checked"]
        for code in dict.fromkeys(violation.code for violation in self.violations):
            first, *more = (violation for violation in self.violations if violation.code == code)
            lines.append(
                f"{code} at {_text(first.shape)}: {first.message}"
                + (f" (and {len(more)} more)" if more else "")
            )
        if self.idle_cores:
            shape, route, idle = max(self.idle_cores, key=lambda entry: entry[2])
            lines.append(
                f"{len(self.idle_cores)} shapes leave cores idle, "
                f"up to {idle} at {_text(shape)} on route {route}"
            )
        if self.large_offsets:
            shape, tensor, offset = min(self.large_offsets, key=lambda entry: entry[2])
            lines.append(
                f"{len(self.large_offsets)} shapes have byte offsets of 2**31 or more, from {offset:,} "
                f"in {tensor} at {_text(shape)}; the kernel must compute them in 64 bits"
            )
        return "\n".join(lines)


def _text(shape: Shape) -> str:
    return ", ".join(f"{name}={value}" for name, value in shape.items())


class TilingChecks:
    def __init__(self, on_report: Callable[[TilingReport], object] = lambda report: None) -> None:
        self._on_report = on_report

    def check(
        self,
        planner: Planner,
        platform: Platform,
        *,
        sizes: Mapping[str, Iterable[Any]],
        routes: Sequence[Route] = (),
        before: Callable[..., Plan | str] | None = None,
    ) -> TilingReport:
        """Call `planner(**shape)` over `sizes` and both sides of each boundary of `routes`.

        `before` is the planner as it was; shapes in no route's domain must keep the route that it gives.
        """
        if (
            min(platform.cores, platform.buffer_bytes, platform.cache_line_bytes, platform.buffer_alignment)
            < 1
        ):
            raise FusionscopeError(f"every figure of {platform} must be 1 or more")
        domains = [(route, Domain(route.domain)) for route in routes]
        shapes = _sweep(sizes, [domain for _, domain in domains])
        for route, domain in domains:
            if not any(map(domain, shapes)):
                raise FusionscopeError(
                    f"no shape of the sweep lies in {route.name}'s domain; add one to sizes"
                )
        violations, idle, large = [], [], []
        for shape in shapes:
            plan = planner(**shape)
            if not isinstance(plan, Plan):
                raise FusionscopeError(f"at {_text(shape)} the planner returned {plan!r}, not a Plan")
            due = next((route for route, domain in domains if domain(shape)), None)
            taken = next((route for route in routes if route.name == plan.route), None)
            problems = (
                *_routing(plan, due, taken, before and before(**shape)),
                *check_plan(plan, platform, taken),
            )
            violations += [Violation(code, shape, message) for code, message in problems]
            if plan.launched_cores < platform.cores:
                idle.append((shape, plan.route, platform.cores - plan.launched_cores))
            spans: list[Write | Scratch] = [*plan.writes, *plan.scratch]
            offset, tensor = max(((s.start + s.size - 1, s.tensor) for s in spans if s.size), default=(0, ""))
            if offset > INT32_MAX:
                large.append((shape, tensor, offset))
        return TilingReport(tuple(shapes), tuple(violations), tuple(idle), tuple(large))

    def assert_valid(self, planner: Planner, platform: Platform, **options: Any) -> TilingReport:
        """`check`, failing on any violation."""
        __tracebackhide__ = True
        report = self.check(planner, platform, **options)
        self._on_report(report)
        if report.violations:
            raise AssertionError(str(report))
        return report


def _routing(plan: Plan, due: Route | None, taken: Route | None, earlier: Plan | str | None) -> Problems:
    old = earlier.route if isinstance(earlier, Plan) else earlier
    if due and plan.route != due.name:
        yield "route-not-taken", f"it takes {plan.route}, but lies in {due.name}'s domain, {due.domain}"
    elif not due and taken:
        yield "route-leaks", f"it takes {taken.name} outside that route's domain, {taken.domain}"
    elif not due and old is not None and plan.route != old:
        yield "route-changed", f"it takes {plan.route}, and took {old} before"


def _sweep(sizes: Mapping[str, Iterable[Any]], domains: Sequence[Domain]) -> list[Shape]:
    values = {name: list(given) for name, given in sizes.items()}
    for domain in domains:
        for name, boundary in domain.boundaries():
            values.setdefault(name, []).extend(
                size for size in (boundary - 1, boundary, boundary + 1) if size >= 1
            )
    axes = [list(dict.fromkeys(each)) for each in values.values()]
    count = math.prod(map(len, axes)) if axes else 0
    if not 0 < count <= MAX_SHAPES:
        raise FusionscopeError(f"the sweep has {count:,} shapes; sizes must give 1 to {MAX_SHAPES:,}")
    return [dict(zip(values, shape, strict=True)) for shape in product(*axes)]
