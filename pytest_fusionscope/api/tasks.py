"""`write_tasks`, and the checks that a task's tests call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

from pytest_fusionscope.api.stand_ins import calls_a_real_package, import_vendor, stand_in_calls
from pytest_fusionscope.api.workspace import PathLike, Where, Workspace, as_path
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.text import as_lines
from pytest_fusionscope.report.documents import Json, document
from pytest_fusionscope.report.task_text import task_lines
from pytest_fusionscope.report.terminal import finding_lines
from pytest_fusionscope.tasks.writing import Task, TaskWriter, Written

if TYPE_CHECKING:
    from pytest_fusionscope.tasks.checks import TaskChecks

__all__ = ["TaskChecks", "TasksResult", "checked_device", "task_checks", "write_tasks", "write_tasks_in"]


@dataclass(frozen=True)
class TasksResult:
    """Public: `tasks`, `to_json`, and the text that shows it."""

    written: Written
    folder: str
    warnings: tuple[str, ...]

    @property
    def tasks(self) -> tuple[Task, ...]:
        """One for each item, in the plan's order."""
        return self.written.tasks

    def to_json(self) -> Json:
        """What `fusionscope tasks --json` prints."""
        fields = {name: getattr(self.written, name) for name in self.written.__struct_fields__}
        return document(fields | {"warnings": self.warnings})

    def __str__(self) -> str:
        return as_lines([*self.warnings, *task_lines(self.written, self.folder)])


def write_tasks(
    path: Where, out: PathLike, *, extensions: Iterable[object] = (), **settings: Any
) -> TasksResult:
    """Write a program into the folder `out` for each item of the plan. A file that was edited is kept."""
    return write_tasks_in(Workspace(settings, extensions), path, out)


def write_tasks_in(workspace: Workspace, path: Where, out: PathLike) -> TasksResult:
    folder, ids = as_path(out), []

    def captures() -> Iterator[Any]:
        for capture in workspace.each(path, lambda capture: capture, _refuse):
            ids.append(capture.id)
            yield capture

    workings = workspace.workings(max(captures(), key=lambda capture: capture.compute_us))
    analysis, warnings = workings.analysis, list(finding_lines(workings.analysis))
    if analysis.step is None:
        raise FusionscopeError("; ".join([f"{analysis.id} has no plan, and so no tasks", *warnings]))
    if len(ids) > 1:
        warnings.append(
            f"warning: of the {len(ids)} captures, these are for {analysis.id}, which has the most compute"
        )
    return TasksResult(
        TaskWriter(workings, workspace.configuration, import_vendor).write(folder),
        str(folder),
        tuple(warnings),
    )


def _refuse(capture_id: str, error: str) -> NoReturn:
    raise FusionscopeError(f"{capture_id}: {error}")


def checked_device(name: str) -> str:
    from pytest_fusionscope.backends.torch_device import current_device

    return current_device(name)


def task_checks(
    device: str | None, tell: Callable[[str], object], skip: Callable[[str], NoReturn]
) -> TaskChecks:
    from pytest_fusionscope.tasks.checks import TaskChecks, Vendor

    return TaskChecks(device, Vendor(stand_in_calls, calls_a_real_package), tell, skip)
