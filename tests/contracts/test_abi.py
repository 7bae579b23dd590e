import json
import shutil

import pytest

from pytest_fusionscope.cli import abi_gate

from support import PROJECT

PYTHON = """
from ops import ONE
s1 = graph.create_size("s1")  # graph.create_size("s7")
again, fixed = graph.create_size("s1"), 128
z0 = graph.create_axis("z0", s1 * Symbol("s10") + fixed)
z1 = graph.create_axis(name="z1", size=s2)
load.y.axis = [z0, z1]
load.y.strides = [z1.size * Symbol("max(s3, 1e3)"), ONE]
"""
CPP = """
auto s1 = graph.CreateSizeVar("s1"); // graph.CreateSizeVar("s7");
auto fixed = graph.CreateSizeVar(128);
auto wide = Symbol("s2"); auto unused = Symbol("s8");
auto z0 = graph.CreateAxis("z0", s1 * Symbol("s10") /* Symbol("s9") */ + Symbol(4, "four"));
auto z1 = graph.CreateAxis(
    "z1", wide);
*load.y.axis = {z0.id, z1.id};
*load.y.strides = {Symbol("s3"), ops::One};
"""
JSON = json.dumps(
    {
        "symbols": ["s1", "s1"],
        "axes": [{"name": "z0", "size": "s1 * s10"}],
        "tensors": [{"name": "x", "repeats": ["s2", 4], "strides": ["s3", "z0"]}],
    }
)


@pytest.mark.parametrize(("name", "text"), [("g.py", PYTHON), ("g.cpp", CPP), ("g.json", JSON)])
def test_symbols_in_string_order(fusion_abi, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert fusion_abi.symbols(tmp_path / name) == ["s1", "s10", "s2", "s3"]


@pytest.fixture
def check(command, tmp_path):
    def run(graph, tiling):
        (tmp_path / "g.json").write_text(json.dumps(graph))
        (tmp_path / "t.cpp").write_text(tiling)
        result = command("--graph", "g.json", "--tiling", "t.cpp", "--json", main=abi_gate.main)
        return result.status, result.json.get("findings")

    return run


def entry(parameters, name="AutofuseTiling"):
    return (
        f'extern "C" int64_t {name}({parameters}AutofuseTilingData* tiling, uint32_t* workspace, '
        "uint32_t cores);\n"
    )


KS = {"symbols": ["ks10", "ks0", "ks2"]}
RIGHT = "uint32_t ks0, uint32_t ks2, uint32_t ks10, "


@pytest.mark.parametrize(
    ("tiling", "expected"),
    [
        (entry(RIGHT), []),
        (entry("const int64_t ks0 /* rows, */,\n // uint32_t ks1,\n unsigned int, size_t ks10, "), []),
        (
            entry(RIGHT)
            + "int f() { return AutofuseTiling(1, 2, tiling); }\n"
            + entry("uint32_t blocks, ", "AutofuseLaunch"),
            [],
        ),
        (
            entry(RIGHT)
            + entry("", "PgoGetKey")
            + 'extern "C" int GetSymbolTilingCacheKey(Context* context);',
            [],
        ),
        (entry("uint32_t ks0, uint32_t ks10, uint32_t ks2, "), [("FA003", "ks10 is misplaced")]),
        (entry("uint32_t ks0, uint32_t ks10, "), [("FA001", "ks2 is missing")]),
        (entry(RIGHT + "uint32_t ks11, "), [("FA002", "ks11 is extra")]),
        (entry("uint32_t, uint32_t, "), [("FA004", "takes 2")]),
        (
            entry(RIGHT) + entry("char* file, uint32_t ks0, uint32_t ks2, ", "PgoTilingSearch"),
            [("FA001", "ks10")],
        ),
        (
            entry(RIGHT) + entry("const char* file, ", "AutofuseTilingWithConfig"),
            [("FA001", "ks0"), ("FA001", "ks2"), ("FA001", "ks10")],
        ),
        (
            entry(RIGHT) + "std::string GetCacheKey(uint32_t ks2, uint32_t ks0, uint32_t ks10) {}",
            [("FA003", "ks2")],
        ),
        (f"/* {entry(RIGHT)} */", [("FA005", "no AutofuseTiling")]),
    ],
)
def test_signatures(check, tiling, expected):
    status, findings = check(KS, tiling)
    assert (status, [finding["code"] for finding in findings]) == (
        int(bool(expected)),
        [code for code, _ in expected],
    )
    for finding, (code, text) in zip(findings, expected, strict=True):
        assert text in finding["message"]
        assert code == "FA005" or "(uint32_t ks0, uint32_t ks2, uint32_t ks10)" in finding["message"]


def test_one_other_name_makes_it_string_order(check):
    assert check({"symbols": ["ks2", "ks10", "s0"]}, entry("int ks10, int ks2, int s0, ")) == (0, [])


def test_collected_and_none_is_static(check):
    graph = {"symbols": [], "implementation": {"symbols": ["s0"]}}
    assert (check(graph, entry("")), check(graph, entry("uint32_t s0, "))[0]) == ((0, []), 1)


def test_never_collected_falls_back_with_a_warning(check):
    status, [finding] = check(
        {"symbols": None, "implementation": {"symbols": ["s0"]}}, entry("uint32_t s0, ")
    )
    assert (status, finding["code"], finding["severity"]) == (0, "FA101", "warning")


def test_a_static_implementation_behind_a_dynamic_interface(check):
    assert check({"symbols": ["s0"], "implementation": {"symbols": []}}, entry("uint32_t s0, ")) == (0, [])


def test_a_file_that_is_no_graph_is_never_static(check):
    assert check({"name": "x"}, entry(""))[0] == 2


def test_files_are_paired_by_folder(command, fusion_abi, tmp_path):
    for name in ("good", "bad"):
        shutil.copytree(PROJECT / "fixtures" / "abi", tmp_path / name)
    fusion_abi.assert_matches("good/graph.py", "good/tiling.cpp")
    (tmp_path / "bad" / "tiling.cpp").write_text("\n" + entry("uint32_t ks0, uint32_t ks10, "))
    result = command("good/tiling.cpp", "bad/graph.py", main=abi_gate.main)
    assert (result.status, result.out.count("\n")) == (1, 1)
    assert result.out.startswith("bad/tiling.cpp:2: FA001 AutofuseTiling: the graph's symbol ks2 is missing")
    with pytest.raises(AssertionError, match="ks2 is missing"):
        fusion_abi.assert_matches("bad/graph.py", "bad/tiling.cpp")
