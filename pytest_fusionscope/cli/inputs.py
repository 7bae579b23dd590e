"""From a command's flags to the workspace that it runs in."""

from __future__ import annotations

import argparse

from pytest_fusionscope.api.options import given_settings
from pytest_fusionscope.api.workspace import Workspace


def workspace_for(args: argparse.Namespace) -> Workspace:
    return Workspace(given_settings(args), show_progress=True)
