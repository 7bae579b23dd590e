"""Every call and removal is run in place of real torch code, and gives its values and its gradients."""

import pkgutil
from importlib import import_module
from pathlib import Path

import pytest

from calling import CASES, NEAR_MISSES, step_of  # isort: skip

from pytest_fusionscope import analysis
from pytest_fusionscope.analysis.proposals import Edit
from pytest_fusionscope.backends.ascend.calls import COMPOSED, DECOMPOSED
from pytest_fusionscope.catalogue.ready_made import ReadyMade

from observing import observe
from pasting import faults

for module in sorted(Path(__file__).parent.glob("cases_*.py")):
    import_module(module.stem)


def last_name(call):
    return (call or "").rsplit(".", 1)[-1]


def offered(case, found):
    """The snippets and the conditions. An alternative may lose its place in the plan to a rival."""
    for item in found.plan:
        is_named = case.offered in map(last_name, (item.call or "").split(", "))
        if item.kind != "build" and (is_named or item.title.startswith(case.offered)):
            return [each.snippet for each in item.site_snippets], item.conditions
    for each in (each for block in found.blocks for each in block.operators):
        if each.fits and each.is_alternative and last_name(each.call) == case.offered:
            return [site.snippet for site in each.site_snippets], each.conditions
    return [], ()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.ranks == 1])
def test_the_snippet_gives_the_results_of_the_code(name, tmp_path):
    case = CASES[name]
    observed = observe(step_of(case), tmp_path)
    found = observed.analysis(chip=case.chip)
    snippets, conditions = offered(case, found)
    operators = [each for block in found.blocks for each in block.operators]
    assert snippets, [(each.kernel, each.nearest_miss) for each in operators]
    assert not case.pattern or case.pattern in [each.pattern for each in operators if each.fits]
    assert case.asks in " ".join(conditions)
    for snippet in snippets:
        assert faults(snippet, observed) == [], snippet.text
        assert case.says in snippet.text

    guessed, conditions = offered(case, observed.analysis(chip=case.chip, recorded=False))
    assert bool(guessed) != case.needs_recording
    if case.unless:
        assert case.unless in " ".join(conditions)
    elif guessed:
        assert faults(guessed[0], observed, bound_like=snippets[0], variables=case.variables) == [], guessed[
            0
        ].text


@pytest.mark.parametrize("name", [name for name, case in NEAR_MISSES.items() if case.ranks == 1])
def test_other_mathematics_is_not_offered(name, tmp_path):
    case = NEAR_MISSES[name]
    found = observe(step_of(case), tmp_path).analysis(chip=case.chip)
    assert found.aligned_pct > 50
    assert offered(case, found)[0] == []
    reasons = [each.nearest_miss or "" for block in found.blocks for each in block.operators]
    assert case.pattern in " ".join(reasons)


def test_every_entry_of_the_catalogue_is_run():
    entries = [each for each in (*DECOMPOSED, *COMPOSED) if isinstance(each, ReadyMade) and each.write]
    for_inference = {(case.offered, case.pattern) for case in CASES.values()}
    for_training = {(case.offered, case.pattern) for case in CASES.values() if case.trains}
    untried = [
        (each.call, each.motif.name)
        for each in entries
        if (last_name(each.call), each.motif.name.removesuffix(" backward"))
        not in (for_training if each.has_gradient else for_inference)
    ]
    assert untried == []


def test_every_removal_is_run():
    modules = [
        import_module(each.name) for each in pkgutil.iter_modules(analysis.__path__, f"{analysis.__name__}.")
    ]
    changes = {each for module in modules for each in vars(module).values() if isinstance(each, Edit)}
    titles = {each.title for each in changes if each.kind == "remove"}
    assert len(titles) > 10
    assert [
        title for title in titles if not any(title.startswith(case.offered) for case in CASES.values())
    ] == []
