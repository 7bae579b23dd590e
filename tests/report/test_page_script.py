"""The plan's page, used with a mouse and a keyboard in headless Chromium."""

import pytest

from pytest_fusionscope.api import analyze, review

from support import DEMO

# The demo's plan: 1 removes the Cos and Sin tables, 2 calls for Add+RmsNorm, 3 is MatMulV3+Gelu, and
# 4 builds Slice+RmsNorm.
EVERY = [1, 2, 3, 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    analysis = analyze(DEMO / "made-up-baseline")
    analysis.write(folder)
    review(DEMO / "made-up-baseline", DEMO / "made-up-add-norm").write(folder)
    notebook = f'<meta charset="utf-8"><body style="margin:0">{analysis._repr_html_()}'
    (folder / "notebook.html").write_text(notebook, encoding="utf-8")
    return folder


@pytest.fixture
def page(browser, folder):
    yield browser.open(folder / "fusion_scope.html")
    assert browser.complaints() == []


def ranks(page, selector=".item"):
    return page.each(selector, "+it.dataset.rank")


def state(page):
    return ranks(page, ".item[open]"), page.value("location.hash")


def item(rank, part):
    return f'[data-rank="{rank}"] {part}'


def go(page, script):
    """Run a script that changes the address, and wait for the last event of that change."""
    page.value(f"{script}; new Promise(done => addEventListener('hashchange', () => done()))")


def pasted(page):
    page.value("document.body.prepend(document.createElement('textarea'))")
    page.click("textarea")
    page.press("v", 86, commands=["paste"])
    return page.value("document.querySelector('textarea').value")


def copy(page, snippet):
    page.click(f"{snippet} button")
    return page.value(
        f"var [button] = seen('{snippet} button');"
        "new Promise(done => (function look() {"
        "  button.innerText === 'Copy' ? requestAnimationFrame(look) : done(button.innerText) })())"
    )


def test_search_wants_every_word_and_ignores_an_items_neighbours(page):
    for words, found in {
        "RMSNORM": [2, 4],
        "rmsnorm  slice": [4],
        "npu_add_rms_norm": [2],
        "FlashAttentionScore": [],  # it is in every item's strip
        ".*": [],
        " ": EVERY,
    }.items():
        page.type("#search", words)
        assert ranks(page) == found
        assert page.texts("#shown") == ["" if found == EVERY else f"Items that match: {len(found)} of 4."]


def test_a_kind_narrows_the_search(page):
    page.type("#search", "rmsnorm")
    for kind, found in {"call": [2], "remove": [], "": [2, 4]}.items():
        page.choose("#kind", kind)
        assert ranks(page) == found


def test_sorting_keeps_each_items_rank(page):
    page.choose("#order", "row")
    assert ranks(page) == [1, 4, 2, 3]
    page.choose("#order", "host")  # 20, 12, 6 and 6 gaps; a tie goes by rank
    assert ranks(page) == EVERY
    page.choose("#order", "device")
    times = list(map(float, page.texts(".item .device b")))
    assert times == sorted(times, reverse=True)
    page.choose("#order", "rank")
    assert ranks(page) == EVERY


def test_the_address_follows_the_item_that_is_opened(page):
    page.click(".lead a")
    assert state(page) == ([1], "#item-1")
    page.click(item(3, ".change b"))
    assert state(page) == ([1, 3], "#item-3")
    page.click(item(1, ".change b"))
    assert state(page) == ([3], "#item-3")
    page.reload()
    assert state(page) == ([3], "#item-3")
    page.click(item(3, ".change b"))
    assert state(page) == ([], "")


def test_the_keyboard_opens_an_item_too(page):
    page.value(f"seen('{item(2, 'summary')}')[0].focus()")
    page.press("Enter", 13, text="\r")
    assert state(page) == ([2], "#item-2")


def test_a_link_shows_an_item_that_a_search_hid(page):
    page.click(item(1, ".rank a"))
    page.type("#search", "gelu")
    page.click(".lead a")
    assert (ranks(page), state(page)) == (EVERY, ([1], "#item-1"))


@pytest.mark.parametrize("name", ["fusion_scope.html", "notebook.html"])
def test_a_search_right_after_a_link_is_kept(browser, folder, name):
    browser.open(folder / name)
    if name == "notebook.html":
        browser.enter_frame()
    # In one task, as on a busy browser: the search is typed before the link's hashchange arrives.
    go(
        browser,
        "seen('.lead a')[0].click();"
        "var [search] = seen('#search'); search.value = 'slice'; search.dispatchEvent(new Event('input'))",
    )
    assert ranks(browser) == [4]


def test_an_edited_address_and_the_back_button_show_a_hidden_item(page):
    go(page, "location.hash = '#item-1'")
    page.type("#search", "slice")
    go(page, "location.hash = '#item-3'")
    assert (ranks(page), state(page)) == (EVERY, ([1, 3], "#item-3"))
    page.type("#search", "slice")
    go(page, "history.back()")
    assert (ranks(page), state(page)) == (EVERY, ([1, 3], "#item-1"))


@pytest.mark.parametrize(("fragment", "opened"), [("#item-4", [4]), ("#item-40", []), ("#%22]<b", [])])
def test_an_address_opens_its_item_or_nothing(browser, folder, fragment, opened):
    browser.open(folder / "fusion_scope.html", fragment)
    assert (ranks(browser, ".item[open]"), browser.complaints()) == (opened, [])


def test_open_all_opens_what_is_shown_and_then_closes_it(page):
    page.type("#search", "rmsnorm")
    page.click("#open-all")
    assert page.texts("#open-all") == ["Close all"]
    page.type("#search", " ")
    assert (state(page), page.texts("#open-all")) == (([2, 4], ""), ["Open all"])
    page.click("#open-all")
    assert state(page) == (EVERY, "")
    page.click("#open-all")
    assert state(page) == ([], "")


@pytest.mark.parametrize("has_clipboard", [True, False])
def test_code_is_copied_whole(page, has_clipboard):
    if not has_clipboard:
        page.value("Object.defineProperty(navigator, 'clipboard', {}); 0")
    page.click(item(1, ".change b"))
    assert copy(page, item(1, ".snippet")) == "Copied"
    assert pasted(page) == analyze(DEMO / "made-up-baseline").captures[0].plan[0].snippet


def test_a_reviews_guard_is_copied(browser, folder):
    assert copy(browser.open(folder / "fusion_review.html"), ".snippet") == "Copied"
    assert (pasted(browser).startswith("def test_"), browser.complaints()) == (True, [])


def test_an_item_leads_to_its_task(page):
    page.click(item(4, ".change b"))
    assert page.texts("pre")[-1] == "pytest tasks/test_build_slice_rmsnorm.py"


def test_without_script_items_open_and_no_control_is_dead(browser, folder):
    browser.open(folder / "fusion_scope.html", script=False).click(item(2, ".change b"))
    browser.click(item(4, ".rank a"))
    assert (state(browser), browser.texts("button, input, select")) == (([2, 4], "#item-4"), [])


def test_the_policy_runs_no_script_but_the_pages_own(browser, folder, tmp_path):
    text = (folder / "fusion_scope.html").read_text(encoding="utf-8")
    (tmp_path / "edited.html").write_text(f"{text}<script>window.ran = 1</script>", encoding="utf-8")
    browser.open(tmp_path / "edited.html")
    assert (browser.value("window.ran"), browser.texts("#open-all")) == (None, ["Open all"])


def test_it_works_in_a_notebooks_frame(browser, folder):
    browser.open(folder / "notebook.html")
    assert browser.value("document.querySelector('iframe').contentDocument") is None
    browser.enter_frame()
    browser.click(".lead a")
    assert ranks(browser, ".item[open]") == [1]
    browser.type("#search", "slice")
    browser.click(item(4, ".change b"))
    assert (ranks(browser), ranks(browser, ".item[open]")) == ([4], [4])
    assert copy(browser, item(4, ".snippet")) == "Copied"
    assert pasted(browser).startswith("outputs = fused_slice_rmsnorm(")
    assert (browser.fetched(), browser.complaints()) == ([], [])
