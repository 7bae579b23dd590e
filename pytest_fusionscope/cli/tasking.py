"""`fusionscope tasks`."""

from __future__ import annotations

import argparse

from pytest_fusionscope.api.tasks import write_tasks_in
from pytest_fusionscope.cli.inputs import workspace_for
from pytest_fusionscope.cli.running import HOLDS, print_json


def tasks(args: argparse.Namespace) -> int:
    result = write_tasks_in(workspace_for(args), args.path, args.out)
    if args.json:
        print_json(dict(result.to_json()))
    else:
        print(result)
    return HOLDS
