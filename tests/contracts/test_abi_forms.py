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
        (entry("dim_t s0, [[maybe_unused]] const int64_t &s1, "), []),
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
    ],
)
def test_names_built_at_run_time_are_not_guessed(symbols, suffix, text):
    with pytest.raises(FusionscopeError, match=r"line \d takes a size from .* known only at run time"):
        symbols(suffix, text)


def test_a_torchair_dump_holds_its_tiling_in_a_string(command, tmp_path):
    (tmp_path / "asc_graph.py").write_text(GRAPH)
    for source, status in ((entry(), 0), (WRONG, 1)):
        (tmp_path / "asc_kernel.py").write_text(f"name = 'f(x)'\nhost_impl = '''\n{source}'''")
        result = command("asc_graph.py", main=abi_gate.main)
        assert result.status == status
    assert result.out.startswith("asc_kernel.py:3: FA001 AutofuseTiling: the graph's symbol s0 is missing")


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
    found = [(finding["code"], finding["message"].split()[3]) for finding in result.json["findings"]]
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
        assert bool(result.json["errors"]) == bool(result.status)
