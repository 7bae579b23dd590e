"""The manual names everything that the product has."""

import inspect
import re
import runpy

import msgspec
import pytest

from pytest_fusionscope.analysis.items import Item
from pytest_fusionscope.analysis.results import Analysis
from pytest_fusionscope.api.options import OPTIONS
from pytest_fusionscope.base.settings import SETTING_NAMES
from pytest_fusionscope.base.verdicts import CLOSING, Verdict, decide
from pytest_fusionscope.base.vocabulary import Evidence, RefusalCode
from pytest_fusionscope.gate.rules import RULES
from pytest_fusionscope.gate.samples import SAMPLES
from pytest_fusionscope.review.results import Comparison, Review

from support import PROJECT

PAGES = [*PROJECT.glob("*.md"), *PROJECT.glob("docs/*.md")]
JSON_FIELDS = [
    field.encode_name
    for kind in (Analysis, Item, Comparison, Review)
    for field in msgspec.structs.fields(kind)
    if "never in JSON" not in getattr(field.type, "__metadata__", ())
]


def page(name):
    return (PROJECT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("docs/gate.md", [f"| {code} |" for code in (*RULES, *(sample.code for sample in SAMPLES))]),
        ("docs/method.md", [f"`{each}`" for each in (*Evidence, *RefusalCode)]),
        ("docs/reports.md", [f"`{name}" for name in JSON_FIELDS]),
        ("README.zh.md", [f"`{verdict}`" for verdict in Verdict]),
        ("README.md", [f"(docs/{path.name})" for path in PROJECT.glob("docs/*.md")]),
        ("docs/reference.md", [f"`{name}`" for name in SETTING_NAMES]),
        ("README.md", re.findall(r"- id: \S+", page(".pre-commit-hooks.yaml"))),
    ],
)
def test_a_page_is_complete(name, expected):
    assert [text for text in expected if text not in page(name)] == []


def test_the_generated_tables_are_those_of_the_code():
    filled = runpy.run_path(str(PROJECT / "docs" / "tables.py"))["filled"]
    assert [path.name for path in PAGES if filled(page(path)) != page(path)] == [], "run `make docs`"
    assert "`fusionscope analyze`" in filled("<!-- generated:commands -->\nstale\n<!-- end -->")


def test_the_settings_with_a_flag_come_first():
    flagged = {option.setting for option in OPTIONS}
    assert set(SETTING_NAMES[: SETTING_NAMES.index("peak_tflops") + 1]) == flagged


def test_the_verdicts_stand_in_the_order_in_which_they_are_tried():
    tried = [Verdict[name] for name in re.findall(r"Verdict\.(\w+)", inspect.getsource(decide))]
    listed = re.findall(r"\| `([a-z-]+)` \| (Fails|Closes) \|", page("docs/review.md"))
    assert listed == [(verdict, "Closes" if verdict in CLOSING else "Fails") for verdict in tried]


def leads_somewhere(source, file, anchor):
    target = source.parent / file if file else source
    headings = re.findall(r"^#+ (.*)", page(target), re.MULTILINE) if anchor and target.exists() else []
    anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return anchor in anchors if anchor else target.exists()


def test_links_lead_somewhere():
    links = [
        (path, *link) for path in PAGES for link in re.findall(r"\]\(([^)#]*)#?([^)]*)\)(?!`)", page(path))
    ]
    assert links
    assert [link for link in links if not leads_somewhere(*link)] == []
