"""Tasks as text: what was written, and how the plan points to them."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from pathlib import PurePath

from pytest_fusionscope.report.formatting import counted
from pytest_fusionscope.tasks.writing import Written


def task_lines(written: Written, folder: str) -> Iterator[str]:
    reasons = {task.reason for task in written.tasks if task.file}
    common = reasons.pop() if len(reasons) == 1 else None
    for rank, task in enumerate(written.tasks, 1):
        yield f"{rank:>3}. {task.kind}: {task.title}"
        if task.file is None:
            yield f"     no task: {task.reason}"
            continue
        more = f", and {counted(len(task.more_files), 'more file')} for sites with other code"
        yield f"     {PurePath(task.file).name}{more if task.more_files else ''}"
        if task.reason and not common:
            yield f"     {task.reason}"
    if common:
        yield f"Each has {common}"
    yield from (f"kept {path}, which you have edited" for path in written.kept)
    yield from (f"that task has changed since: compare it with {path}" for path in written.new_versions)
    yield from (
        f"{path} is no task of this plan; delete it if you are done with it" for path in written.stale
    )
    count = sum(task.file is not None for task in written.tasks)
    if not count:
        yield f"the plan of {written.capture} has no item that can be a program, so nothing was written"
        return
    command = shlex.join(["pytest", folder])
    yield f"{counted(count, 'task')} in {folder}; `{command}` checks them, and --fusion-device times them"
