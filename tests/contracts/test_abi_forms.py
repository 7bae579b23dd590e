"""The forms that the real generator emits, and graphs whose symbols only a run could tell."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.cli import abi_gate

BOTH = "uint32_t s0, uint32_t s1, "
GRAPH = 'a = g.create_size("s0")\nb = g.create_size("s1")\n'


def entry(shapes=BOTH):
    return f'extern "C" int64_t AutofuseTiling({shapes}AutofuseTilingData* t, uint32_t* ws) {{ return 0; }}\n'


def cache_key(*lines):
    return f'extern "C" ge::graphStatus GetSymbolTilingCacheKey(Context *context) {{ {" ".join(lines)} }}'


def topn(shapes):
    return (
        f'extern "C" int64_t GenerateTopnSolutions({shapes}const std::vector<std::map<K, V>> &configs, '
        "int64_t topn, std::vector<AutofuseTilingData> &found);"
    )


def cube(shapes):
    return f"void CallCubeTiling({shapes}int64_t &ws, uint32_t &blocks, CVAutofuseTilingData *data);"


@pytest.fixture
def check(command, tmp_path):
    def run(tiling):
        (tmp_path / "g.py").write_text(GRAPH)
        (tmp_path / "t.cpp").write_text(tiling)
        return command("--graph", "g.py", "--tiling", "t.cpp", "--json", main=abi_gate.main)

    return run


FIRST, SECOND = "key->MutableData()[0] = s0;", "key->MutableData()[1U] = static_cast<int64_t>(s1);"
WRONG = entry("uint32_t s1, ")
HELPER = "void SetTilingRows(uint32_t s1, AutofuseTilingData *data) {}"
PLAIN = entry().removeprefix('extern "C" ')
PROTOTYPE = PLAIN.replace("{ return 0; }", ";")


@pytest.mark.parametrize(
    ("more", "codes"),
    [
        (cube(BOTH), []),
        (cube("uint32_t s1, "), ["FA001"]),
        (cube(""), ["FA001", "FA001"]),
        (topn("int64_t s0, int64_t s1, "), []),
        (topn("int64_t s1, int64_t s0, "), ["FA003"]),
        (topn(""), ["FA001", "FA001"]),
        ('extern "C" long int PGOGetProfiling(void *in, uint32_t bytes, AutofuseTilingData *data);', []),
        ('extern "C" long int PGORun(uint32_t s1, AutofuseTilingData *data);', ["FA001"]),
        ("static void SetTilingRows(uint32_t s1, AutofuseTilingData *data) {}", []),
        (f"namespace {{ {HELPER} }}", []),
        (f"namespace optiling {{ {HELPER} }}", ["FA001"]),
        (f"class Tiler {{ public: {HELPER} }};", []),
        ("struct Tiler;" + HELPER.replace("Set", "Tiler::Set"), []),
        (HELPER.replace("Set", "optiling::Set"), ["FA001"]),
        ("typedef long (*PgoTilingSearch)(uint32_t bytes, AutofuseTilingData *data);", []),
        (cache_key(FIRST, SECOND, "key->SetSize(2);"), []),
        (cache_key("auto s1 = 8;", FIRST, "key->SetSize(1);"), ["FA001"]),
        (cache_key(FIRST, SECOND, "key->SetSize(1);"), ["FA001"]),
        (cache_key("key->SetSize(0);"), ["FA001", "FA001"]),
        (cache_key("for (int i = 0; i < 2; ++i) key->MutableData()[i] = dims[i];"), ["FA102"]),
        (f"#if 0\n#ifdef A\n#else\n#endif\ndon't {{\n{WRONG}#endif\n", []),
        (f"#if 0\n#if 1\n#endif\n#else\n{WRONG}#endif\n", ["FA001"]),
        (f"#if 1\n#else\n{WRONG}#endif\n", []),
        (f"#if 0 // old\n#elif defined(A)\n{WRONG}#endif\n", ["FA001"]),
        (f'const char *text = R"x(\n)"\n{WRONG})x";', []),
        (f'const char *text = R"(\n#if 0\n)";\n{WRONG}', ["FA001"]),
        (f'#ifdef __cplusplus\nextern "C" {{\n#endif\n{WRONG}#ifdef __cplusplus\n}}\n#endif\n', ["FA001"]),
        (f"namespace optiling {{ {WRONG} }}", ["FA001"]),
        (WRONG.replace("int64_t", "EXPORT int64_t"), ["FA001"]),
        (WRONG.replace("int64_t", '__attribute__((visibility("default"))) int64_t'), ["FA001"]),
        (entry("dim_t s0, [[maybe_unused]] const int64_t s1, "), []),
        (entry("uint32_t s0, const int64_t &s1, "), ["FA001"]),
        (cube("uint32_t s0, const int64_t &s1, "), []),
        (entry("uint32_t s0, void *, "), ["FA001", "FA002"]),
        (entry("uint32_t s0, uint32_t *s9, uint32_t s1, "), ["FA002"]),
        (entry(BOTH + "std::vector<int> more, "), ["FA002"]),
        (entry().replace("uint32_t* ws", "uint32_t s2"), ["FA002"]),
        (entry().replace("AutofuseTilingData* t", "void* t"), []),
        (WRONG.replace("AutofuseTilingData* t", "void* t"), ["FA001"]),
        (cube("uint32_t s1, ").replace("CVAutofuseTilingData", "Cube"), ["FA001"]),
        ("static int64_t AutofuseTilingImpl(AutofuseTilingData *data) {}", []),
        ("static int64_t AutofuseTilingImpl(uint32_t s1, AutofuseTilingData *data) {}", ["FA001"]),
        ("int64_t (*AutofuseTilingPointer)(AutofuseTilingData *);", []),
        ('extern "C" void ClearCacheKey() {} extern "C" size_t GetCacheKeySize() { return 2; }', []),
        (cache_key(FIRST, SECOND), ["FA102"]),
        (cache_key(FIRST, SECOND, "key->SetSize(n);"), ["FA102"]),
        (cache_key(FIRST, SECOND, "key->SetSize(3);"), ["FA002"]),
        (cache_key(FIRST, SECOND, "key->SetSize(2); if (bad) key->SetSize(0);"), []),
        (cache_key("key->SetSize(0); key->Append(s0); key->Append(s1);"), ["FA102"]),
        (f"#if 0 /* off */ || A\n{WRONG}#endif\n", ["FA001"]),
        (f"/* off */ #if 0\n{WRONG}#endif\n", []),
        (f'#define ALL "logs/*"\n{WRONG}', ["FA001"]),
        (entry("uint32_t s0, uint32_t *s1, "), ["FA001"]),
        (entry(BOTH + "float scale, "), ["FA002"]),
    ],
)
def test_generated_forms(check, more, codes):
    result = check(entry() + more)
    assert [finding["code"] for finding in result.json["findings"]] == codes
    assert result.status == (codes not in ([], ["FA102"]))


@pytest.mark.parametrize("shapes", ["SHAPES, ", "uint32_t s0,\n#ifdef WIDE\nuint32_t s1,\n#endif\n"])
def test_parameters_that_the_build_decides_are_not_guessed(check, shapes):
    result = check(entry(shapes))
    assert (result.status, "t.cpp:1: the parameters of AutofuseTiling hold a macro" in result.err) == (
        2,
        True,
    )


@pytest.fixture
def symbols(fusion_abi, tmp_path):
    def read(suffix, text):
        if suffix == "cpp":
            text = f'void Build(AscGraph &g, const char *given) {{ g.CreateSizeVar("s0"); {text} }}'
        elif suffix == "py":
            text = f'g = HintGraph("name")\ng.create_size("s0")\n{text}'
        (tmp_path / f"g.{suffix}").write_text(text)
        return fusion_abi.symbols(tmp_path / f"g.{suffix}")

    return read


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("cpp", 'load.ir_attr.SetOffset(Symbol("s1") * Symbol(2));'),
        ("cpp", 'IndexExpr index("index", g); index.ir_attr.SetExpr(ge::Symbol("s1"));'),
        ("cpp", 'Arange ramp("ramp", g); Symbol by("s1"); ramp.SetStep(by); timer.SetStep(Symbol("s9"));'),
        ("cpp", 'for (auto name : {"s0", "s1"}) g.CreateSizeVar(name);'),
        (
            "cpp",
            'const std::string name = "s" "1"; g.CreateAxis("z" + std::to_string(0), Symbol(name.c_str()));',
        ),
        ("cpp", 'auto size = [&](const char *name) { return g.CreateSizeVar(name); }; size("s1");'),
        ("cpp", 'std::vector<Expression> all; all.push_back(Symbol("s1")); *x.y.repeats = {all[0], One};'),
        ("cpp", 'for (int i = 0; i < 2; ++i) g.CreateAxis("z", sym::Max(Symbol(i + 1), Symbol("s1")));'),
        ("cpp", 'g.CreateSizeVar("s1");\n#if 0\n#if A\n#endif\ng.CreateSizeVar("s9");\n#endif\n'),
        ("cpp", 'g.CreateSizeVar("s1"); auto text = R"(" g.CreateSizeVar("s9"); ")";'),
        ("cpp", '\n#define TILE 128\ng.CreateAxis("z0", Symbol("s1") * Symbol(TILE));'),
        ("py", 'load.attr.ir_attr.offset = 2 * Symbol("s1")'),
        ("py", 'ops.IndexExpr("index", g, Symbol("s1"))'),
        ("py", 'ramp = ops.Arange("ramp", g)\nramp.step = Symbol("s1")\ntimer.step = "s9"'),
        ("py", 'for i, name in enumerate(["s0", "s1"]):\n    g.create_axis(f"z{i}", g.create_size(name))'),
        ("py", 'def size(name):\n    return g.create_size(name)\ng.create_axis("z0", size("s1"))'),
        ("cpp", 'const char *names[] = {"s9", "s1"}; g.CreateSizeVar(names[1]);'),
        ("cpp", '{ std::string name = "load"; } for (auto name : {"s1"}) g.CreateSizeVar(name);'),
        ("cpp", 'config.rows = Symbol("s1"); g.CreateAxis("z0", config.rows);'),
        ("cpp", 'std::vector<Expression> all(1); all.at(0) = Symbol("s1"); g.CreateAxis("z0", all[0]);'),
        ("cpp", '(*x.y.repeats)[0] = Symbol("s1");'),
        ("cpp", 'auto size = [&](const char *n = "s1") { g.CreateSizeVar(n); }; size(); size("s0");'),
        ("cpp", 'g.CreateAxis("s1", g.CreateSizeVar("s1"));'),
        ("py", 'g.create_axis("s1", g.create_size("s1"))'),
        ("py", 'names = ["s9", "s1"]\ng.create_size(names[1])'),
        ("py", 'names = {"rows": "s1"}\ng.create_size(names["rows"])'),
        ("py", 'for axis, name in zip(["z0"], ["s1"]):\n    g.create_axis(axis, g.create_size(name))'),
        (
            "py",
            'for name in ["x"]:\n    Data(name, g)\nfor name in "s0 s1".split():\n    g.create_size(name)',
        ),
        ("py", 'name = "load"\ndef size(name="s1"):\n    g.create_size(name)\nsize()\nsize("s0")'),
        ("py", 'self.rows = Symbol("s1")\ng.create_axis("z0", self.rows.simplify())'),
        ("py", 'import torch\ng.create_size("s1")\ntorch.randn(size=(rows, 3))'),
        ("json", json.dumps({"symbols": {"s0": 4, "s1": 8}})),
        ("json", json.dumps({"symbols": ["s0"], "nodes": [{"name": "load", "offset": "2 * s1"}]})),
        ("json", json.dumps({"symbols": ["s0"], "base": "s9", "nodes": [{"type": "Arange", "step": "s1"}]})),
    ],
)
def test_where_symbols_are_found(symbols, suffix, text):
    assert symbols(suffix, text) == ["s0", "s1"]


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("cpp", 'for (int i = 0; i < 2; ++i) g.CreateSizeVar("s" + std::to_string(i));'),
        ("cpp", 'std::string name = "s"; name += digit; g.CreateAxis("z0", Symbol(name.c_str()));'),
        ("cpp", 'char name[8]; snprintf(name, 8, "s%d", 1); g.CreateAxis("z0", Symbol(name));'),
        ("cpp", "g.CreateSizeVar(given);"),
        ("cpp", 'Symbol size(given); g.CreateAxis("z0", size);'),
        ("cpp", 'g.CreateAxis("z0", SizeFromHeader(1));'),
        ("cpp", "g.CreateSizeVar(config.name);"),
        ("py", 'for i in range(2):\n    g.create_size("s" + str(i))'),
        ("py", 'for i in range(2):\n    g.create_size("s%d" % i)'),
        ("py", 'names = ["s{}".format(i) for i in range(2)]\ng.create_axis("z0", Symbol(names[0]))'),
        ("py", 'name = "s"\nname += "1"\ng.create_size(name)'),
        ("py", "from config import NAMES\nfor name in NAMES:\n    g.create_size(name)"),
        ("py", 'def build(rows):\n    g.create_axis("z0", rows)'),
        ("py", "g.create_size(config.name)"),
        ("py", 'size = g.create_size\nsize("s1")'),
        ("py", 'def size(name):\n    g.create_size(name)\nsize("s1")\nlist(map(size, more))'),
        ("py", 'names = ["s1"]\nnames.insert(0, "s2")\nfor name in names:\n    g.create_size(name)'),
        ("py", 'names = ["s1", "s2"]\nfor i in range(rank):\n    g.create_size(names[i])'),
        ("py", 'g.create_size("s1" if wide else "s2")'),
        ("py", 'import config\ng.create_axis("z0", config.rows)'),
        ("py", 'from config import rows\ng.create_axis("z0", rows())'),
        ("py", 'g.create_axis("z0", symbols("s1:3")[0])'),
        ("cpp", 'char name[] = "s0"; name[1] += 1; g.CreateSizeVar(name);'),
        ("cpp", 'char name[8] = "s0"; snprintf(name, 8, "s%d", 1); g.CreateSizeVar(name);'),
        (
            "cpp",
            'std::vector<std::string> names = {"s0"}; Fill(names); for (auto n : names) g.CreateSizeVar(n);',
        ),
        ("cpp", 'std::vector<Expression> all(2); Fill(all); g.CreateAxis("z0", all[0]);'),
        ("cpp", 'g.CreateSizeVar(wide ? "s1" : "s2");'),
        ("cpp", 'g.CreateAxis("z0", config.rows);'),
        ("cpp", 'g.CreateAxis("z0", config->Rows());'),
        ("cpp", '{ int d = 3; } Expression d = FromHeader(); g.CreateAxis("z0", d);'),
        ("cpp", "\n#define DIM(x) g.CreateSizeVar(#x)\nDIM(s1);"),
    ],
)
def test_names_built_at_run_time_are_not_guessed(symbols, suffix, text):
    with pytest.raises(FusionscopeError, match=r"line \d takes a size from .* known only at run time"):
        symbols(suffix, text)


@pytest.mark.parametrize(
    ("name", "more", "doubt"),
    [
        ("g.py", "from mine import add_sizes\nadd_sizes(g)", "line 4 leaves `add_sizes(g)` to another file"),
        ("g.py", "from pyautofuse import ascir\nascir.utils.dump(g)", None),
        ("g.py", 'setattr(x.y, "strides", [Symbol("s2")])', "line 3 spells s2"),
        ("g.cpp", "AddSizes(g);", "line 1 leaves `AddSizes(g)` to another file"),
        ("g.cpp", '\n#include "sizes.inc"\n', 'line 2 leaves `#include "sizes.inc"` to another file'),
        ("g.cpp", 'Data x("x", g); optimizer.Optimize(g);', None),
    ],
)
def test_symbols_that_may_have_gone_unseen_are_warned_of(fusion_abi, tmp_path, name, more, doubt):
    cpp = f'void Build() {{ g.CreateSizeVar("s0"); g.CreateSizeVar("s1"); {more} }}'
    (tmp_path / name).write_text(GRAPH + more if name == "g.py" else cpp)
    (tmp_path / "t.cpp").write_text(entry())
    findings = fusion_abi.check(tmp_path / name, tmp_path / "t.cpp")
    assert [(each.code, doubt in each.message) for each in findings] == ([("FA103", True)] if doubt else [])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("g.cpp", 'void Build() { g.CreateAxis("z0", 4); builder.Loops({Sym("s0")}); }'),
        ("g.json", '{"symbols": [], "axes": [{"name": "z0", "extent": "s0"}]}'),
        ("g.json", '{"symbols": [{"id": "rows"}]}'),
        ("g.json", '{"symbols": 2}'),
        ("g.json", '{"implementation": "kernel.cpp"}'),
    ],
)
def test_a_graph_that_was_not_understood_is_never_static(fusion_abi, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(FusionscopeError, match="cannot read it as a graph"):
        fusion_abi.symbols(tmp_path / name)


def test_a_macro_that_declares_the_function_is_not_passed_over(check):
    result = check(f"{entry()}#define DEFINE(x) {entry('uint32_t x, ')}DEFINE(s1)")
    assert (result.status, "t.cpp:2: a macro declares a tiling function" in result.err) == (2, True)


def test_a_torchair_dump_holds_its_tiling_in_a_string(command, tmp_path):
    (tmp_path / "asc_graph.py").write_text(GRAPH)
    for source, status in ((entry(), 0), (WRONG, 1)):
        (tmp_path / "asc_kernel.py").write_text(f"name = 'f(x)'\nhost_impl = '''\n{source}'''")
        result = command("asc_graph.py", main=abi_gate.main)
        assert result.status == status
    assert result.out.startswith("asc_kernel.py:3: FA001 AutofuseTiling: the graph's symbol s0 is missing")


@pytest.mark.parametrize(
    ("name", "text", "status", "is_warned"),
    [
        ("search_tiling.cpp", topn("int64_t s0, int64_t s1, "), 0, False),
        ("search_tiling.cpp", topn("int64_t s1, "), 1, False),
        ("tiling_test.cpp", "int main() { return AutofuseTiling(1, 2, &data, &size); }", 0, False),
        ("host.cpp", WRONG, 1, False),
        ("tiling_notes.h", "int f();", 0, True),
    ],
)
def test_no_given_file_is_passed_over_in_silence(command, tmp_path, name, text, status, is_warned):
    for each, content in {"graph.py": GRAPH, "tiling.cpp": entry(), name: text}.items():
        (tmp_path / each).write_text(content)
    result = command(name, main=abi_gate.main)
    assert (result.status, f"{name}: not checked" in result.err) == (status, is_warned)


@pytest.mark.parametrize(("name", "text"), [("graph.py", GRAPH), ("tiling.cpp", "int f();")])
def test_a_run_that_checked_nothing_does_not_pass(command, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    result = command(name, main=abi_gate.main)
    assert (result.status, "no function was checked" in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "status", "missing"),
    [
        ("--graph graph.py --tiling right.cpp", 0, []),
        ("--graph graph.py --tiling none.cpp", 1, ["s0", "s1"]),
        ("--graph graph.py --tiling cube_tiling.cpp", 0, []),
        ("--graph graph.py --tiling topn_tiling.cpp", 1, ["s0"]),
        ("--graph graph.py --tiling pgo_tiling.cpp", 0, []),
        ("--graph graph.py --tiling cache_key_tiling.cpp", 1, ["s0"]),
        ("--graph loop_graph.cpp --tiling none.cpp", 2, []),
        ("--graph loop_graph.cpp --tiling right.cpp", 2, []),
        ("torchair_dump/asc_graph.py", 1, ["s0"]),
    ],
)
def test_the_outside_cases(command, outside_data, monkeypatch, arguments, status, missing):
    monkeypatch.chdir(outside_data("cases/abi"))
    result = command(*arguments.split(), "--json", main=abi_gate.main)
    findings = [each for each in result.json["findings"] if each["code"] != "unreadable"]
    found = [(finding["code"], finding["message"].split()[3]) for finding in findings]
    assert (result.status, found) == (status, [("FA001", symbol) for symbol in missing])


PIECES = [
    "",
    "(",
    ")",
    "{",
    "}",
    '"',
    "&",
    "*",
    ",",
    ";",
    "\n#if 0\n",
    "\n#endif\n",
    "\n#else\n",
    'R"(',
    "\0",
    "=",
]
CPP_GRAPH = """auto size = [&](const char *n) { return g.CreateSizeVar(n); }; Symbol by("s1");
void Build() { Arange r("r", g); r.SetStep(by); *x.y.repeats = {size("s0")}; g.CreateAxis("z", all[0]); }"""


@given(edits=st.lists(st.tuples(st.integers(0, 500), st.sampled_from(PIECES), st.integers(0, 9)), max_size=3))
def test_no_damaged_source_gives_a_traceback(command, tmp_path, edits):
    sources = {"g.py": GRAPH, "g.cpp": CPP_GRAPH, "t.cpp": entry() + cache_key(FIRST, SECOND) + topn(BOTH)}
    for name, text in sources.items():
        for at, piece, removed in edits:
            text = text[: at % len(text)] + piece + text[at % len(text) + removed :]
        (tmp_path / name).write_text(text)
    (tmp_path / "sound.py").write_text(GRAPH)
    for graph in ("g.py", "g.cpp", "sound.py"):
        result = command("--graph", graph, "--tiling", "t.cpp", "--json", main=abi_gate.main)
        assert any(each["severity"] == "error" for each in result.json["findings"]) == bool(result.status)


@pytest.mark.parametrize(
    ("tiling", "codes"),
    [
        (f"static {PLAIN}", ["FA006"]),
        (f"namespace {{ {PLAIN} }}", ["FA006"]),
        (f"struct Tiler {{ {PLAIN} }};", ["FA006"]),
        (f'extern "C" {{ namespace optiling {{ {PLAIN} }} }}', []),
        (PLAIN, []),
        (f"static {PROTOTYPE} {PLAIN}", ["FA006"]),
        (f'extern "C" {PROTOTYPE} namespace {{ {PLAIN} }}', ["FA006"]),
        (f'extern "C" {PROTOTYPE} namespace optiling {{ {PLAIN} }}', ["FA104"]),
        (
            f'namespace optiling {{ extern "C" {PROTOTYPE} }} {PLAIN.replace(" Auto", " optiling::Auto", 1)}',
            [],
        ),
        (
            f"namespace a {{ struct T {{ {PROTOTYPE} }}; }} {PLAIN.replace(' Auto', ' a::T::Auto', 1)}",
            ["FA006"],
        ),
        (f"struct T {{ {PLAIN.replace(BOTH, '')} }}; {entry()}", []),
        (PLAIN + topn(BOTH), ["FA104"]),
        ('extern "C" ' + PROTOTYPE + PLAIN + topn(BOTH), []),
    ],
)
def test_the_front_end_must_be_able_to_call_the_entry_point(fusion_abi, tmp_path, tiling, codes):
    (tmp_path / "g.py").write_text(GRAPH)
    (tmp_path / "t.cpp").write_text(tiling)
    assert [finding.code for finding in fusion_abi.check(tmp_path / "g.py", tmp_path / "t.cpp")] == codes
