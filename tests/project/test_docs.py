"""The manual names everything that the product has."""

import re

import pytest

from pytest_fusionscope.base.settings import SETTING_NAMES
from pytest_fusionscope.catalogue.known import COMPOSED, DECOMPOSED, REMOVALS
from pytest_fusionscope.catalogue.ready_made import ReadyMade
from pytest_fusionscope.gate.samples import MODEL
from pytest_fusionscope.gate.scope_check import CODES

from support import PROJECT

ENTRIES = (*DECOMPOSED, *COMPOSED, *REMOVALS)
MOTIFS = [each.motif if isinstance(each, ReadyMade) else each for each in ENTRIES]


def page(name):
    return (PROJECT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("docs/gate.md", [MODEL, *(f"| {code} |" for code in sorted(CODES))]),
        ("docs/patterns.md", [f"`{motif.name}`" for motif in MOTIFS]),
        ("docs/patterns.md", [each.kernel for each in ENTRIES if isinstance(each, ReadyMade)]),
        ("docs/commands.md", [f"`{name}`" for name in SETTING_NAMES]),
        ("README.md", re.findall(r"- id: \S+", page(".pre-commit-hooks.yaml"))),
    ],
)
def test_a_page_is_complete(name, expected):
    assert [text for text in expected if text not in page(name)] == []


def test_links_lead_somewhere():
    pages = [*PROJECT.glob("README*.md"), *PROJECT.glob("docs/*.md")]
    links = [(path, link) for path in pages for link in re.findall(r"\]\(([^)#]+)[^)]*\)(?!`)", page(path))]
    assert links
    assert [link for path, link in links if not (path.parent / link).exists()] == []
