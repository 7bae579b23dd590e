"""Shorthands that several test modules share. Every capture that they build is made up."""

import tempfile
from pathlib import Path

from pytest_fusionscope.analysis.configuration import Configuration
from pytest_fusionscope.analysis.pipeline import work_out
from pytest_fusionscope.api import review as review_arms
from pytest_fusionscope.api.guards import Guard
from pytest_fusionscope.api.workspace import Workspace
from pytest_fusionscope.backends.ascend.backend import ASCEND
from pytest_fusionscope.base.progress import silent
from pytest_fusionscope.base.settings import Settings
from pytest_fusionscope.capture.sources import find_sources
from pytest_fusionscope.catalogue.extensions import Catalogue

from made_up import Kernel, write_capture

PROJECT = Path(__file__).parents[1]
DEMO = PROJECT / "fixtures" / "demo"
CASES = PROJECT / "tests" / "gate" / "cases"
X = "64,256"


def vec(op, us=10, inputs=X, outputs=X, **fields):
    """By default 10 us with a 2 us launch: vec 2 us, load 4 us and store 2 us."""
    return Kernel(
        op,
        us,
        inputs,
        outputs,
        **{"vec": 0.25, "load": 0.5, "store": 0.25, "launch_us": min(2, us / 5)} | fields,
    )


def captures(path):
    sources = find_sources(path, [ASCEND], ())
    return [capture for source in sources for capture in ASCEND.read(source, Catalogue(), silent)]


def load(path):
    [capture] = captures(path)
    return capture


def made(steps, **options):
    with tempfile.TemporaryDirectory() as folder:
        return load(write_capture(Path(folder) / "made-up", steps, **options))


def configuration(**settings):
    return Configuration.of(Settings(**settings), Catalogue())


def workings_of(capture, **settings):
    return work_out(capture, configuration(**settings))


def analysis_of(capture, **settings):
    return workings_of(capture, **settings).analysis


def plan(kernels, **settings):
    """The analysis of three identical steps."""
    return analysis_of(made([kernels] * 3), **settings)


def chains(analysis, table=1):
    return [unit.chain for unit in analysis.units if unit.table == table]


def refused(analysis):
    return {(refusal.code, refusal.chain) for refusal in analysis.refusals}


def unit(analysis, chain):
    [found] = [each for each in (*analysis.units, *analysis.refusals) if each.chain == chain]
    return found


def guard_says(before, after, *, time=True, **settings):
    """Why a guard fails on `after`, with its record written on `before`. Empty if it passes."""
    workspace = Workspace(settings)
    [old], [new] = workspace.captures(before), workspace.captures(after)
    with tempfile.TemporaryDirectory() as folder:
        Guard(workspace, old).write_record(Path(folder, "record.json"))
        return Guard(workspace, new).regressions_since(Path(folder, "record.json"), time=time)


def compare(before, after, replaced=None, fused=None):
    return review_arms(before, after, replaced=replaced, fused=fused).report


def review(before, after, *, steps=4, replaced=None, fused=None):
    return compare(made([before] * steps), made([after] * steps), replaced, fused)
