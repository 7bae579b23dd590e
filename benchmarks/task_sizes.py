"""Write and run the tasks of models at their real sizes, from recordings on fake tensors.

    python benchmarks/task_sizes.py FOLDER [--out DIR] [NAME ...]

FOLDER is that of recording.py. Each build's candidate is made its reference, so that its tests run too.
"""

from __future__ import annotations

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_fusionscope.api import record_dataflow, write_tasks


def with_the_reference_as_candidate(file: Path) -> None:
    file.write_text(
        file.read_text().replace("\n\nclass Model(", "\n\ncandidate = reference\n\n\nclass Model(")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--out", type=Path, help="keep the tasks here")
    options = parser.parse_intermixed_args()
    one_step = runpy.run_path(str(options.folder / "models.py"))["one_step"]
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        for name in options.names or sorted(path.parent.name for path in options.folder.glob("*/links.json")):
            recording = Path(scratch, f"{name}.json")
            with one_step(name) as step, record_dataflow(recording):
                step()
            began = time.process_time()
            tasks = write_tasks(options.folder / name, out / name, dataflow=str(recording)).tasks
            whole, seconds = sum(task.reason is None for task in tasks), time.process_time() - began
            print(f"{name}: {whole} of {len(tasks)} items have a whole task, in {seconds:.1f} s")
            for task in tasks:
                if task.reason:
                    print(f"  {task.title}: {task.reason}")
                for file in (task.file, *task.more_files) if task.kind == "build" and task.file else ():
                    with_the_reference_as_candidate(Path(file))
        command = [sys.executable, "-u", "-m", "pytest", "-q", "--tb=short", "--import-mode=importlib", out]
        sys.stdout.flush()
        subprocess.run([*command, "--durations=5"], check=False)


if __name__ == "__main__":
    main()
