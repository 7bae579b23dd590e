"""Run every rule of the fusion_scope.md gate."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import read_text
from pytest_fusionscope.base.findings import Finding
from pytest_fusionscope.gate import cell_rules, structure_rules, summary_rules
from pytest_fusionscope.gate.document import MAX_BYTES, Document, parse
from pytest_fusionscope.gate.grammar import NAME
from pytest_fusionscope.gate.rules import RULES
from pytest_fusionscope.gate.samples import MODEL, SAMPLES


def read_document(path: Path) -> Document:
    return parse(read_text(path, MAX_BYTES), str(path))


def check(document: Document) -> list[Finding]:
    rules = (*structure_rules.RULES, *cell_rules.RULES, *summary_rules.RULES)
    return [finding for rule in rules for finding in rule(document)]


def reported(findings: Iterable[Finding], ignore: Collection[str]) -> list[Finding]:
    return sorted((f for f in findings if f.code not in ignore), key=lambda f: (f.line or 0, f.code))


def ignored_codes(codes: Iterable[str]) -> frozenset[str]:
    chosen = frozenset(code.strip().upper() for listed in codes for code in listed.split(",") if code.strip())
    if unknown := sorted(chosen - RULES.keys()):
        raise FusionscopeError(f"cannot ignore {', '.join(unknown)}: the rule codes are {', '.join(RULES)}")
    return chosen


def required(document: Document, wanted: Iterable[str]) -> Iterator[Finding]:
    listed = [cells[NAME].text for _, _, cells in document.unit_rows()]
    line = document.unit_tables[0][1].header.line if document.unit_tables else 1
    for name in wanted:
        if name not in listed:
            message = (
                f"{name} is not registered; add its row before building it (listed: "
                f"{', '.join(listed[:20]) or 'none'})"
            )
            yield Finding("FS305", message, line=line, column=NAME)


def selftest() -> list[str]:
    """What is wrong with the gate itself: the model file must pass, and each sample must trip its rule."""
    problems = [f"the model file trips {finding.code}" for finding in check(parse(MODEL, "model"))]
    for sample in SAMPLES:
        if sample.code not in {finding.code for finding in check(parse(sample.text, sample.name))}:
            problems.append(f"{sample.code} ({sample.name}) no longer fires on its sample")
    return problems
