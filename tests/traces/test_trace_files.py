"""A trace as users save it, and what is said of one that cannot be read."""

import gzip
import json

import pytest

from pytest_fusionscope import FusionscopeError
from pytest_fusionscope.api import load
from pytest_fusionscope.backends.pytorch import trace_file

from made_up_traces import MadeUpTrace

# Its text holds what stands between two events.
TRICKY = 'kernel<a}, {"b">'


@pytest.fixture
def document():
    trace = MadeUpTrace()
    for number in range(40):
        trace.operator("aten::exp", [[8, number + 1]], (TRICKY, 2.5))
    return {
        "deviceProperties": [{"id": 0}, {"id": 1}],
        "traceEvents": trace.events,
        "after": [{"a": 1}, {"b": 2}],
    }


def read(tmp_path, data, name="step.pt.trace.json"):
    (tmp_path / name).write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return load(tmp_path / name)[0]


SAVED = {
    "plain": lambda text: text.encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "with a byte-order mark": lambda text: text.encode("utf-8-sig"),
    "indented, with CRLF": lambda text: json.dumps(json.loads(text), indent=2).replace("\n", "\r\n").encode(),
    "sorted keys": lambda text: json.dumps(json.loads(text), sort_keys=True, separators=(",", ":")).encode(),
    "a bandwidth of inf": lambda text: text.replace('"correlation"', '"GB/s": inf, "correlation"').encode(),
    "bytes that are no UTF-8": lambda text: text.encode().replace(b"LaunchKernel", b"Launch\xff"),
}


@pytest.mark.parametrize("chunk", [37, 500, 2**20])
@pytest.mark.parametrize("saved", SAVED)
def test_every_event_is_read_wherever_a_chunk_ends(tmp_path, monkeypatch, document, chunk, saved):
    monkeypatch.setattr(trace_file, "CHUNK_BYTES", chunk)
    capture = read(tmp_path, SAVED[saved](json.dumps(document)), "whatever.json")
    assert (capture.rows, capture.compute_us) == (40, 100)
    assert set(capture.frame["name"]) == {TRICKY}


def test_the_form_of_2021(tmp_path, document):
    old = {"kernel": "Kernel", "cpu_op": "Operator", "cuda_runtime": "Runtime"}
    for event in document["traceEvents"]:
        event |= {"cat": old[event["cat"]], "tid": "stream 7" if event["tid"] == 7 else "100"}
    frame = read(tmp_path, document).frame
    assert (set(frame["op"]), set(frame["stream"])) == ({"Exp"}, {"7"})


def test_times_count_from_the_base(tmp_path, document):
    capture = read(tmp_path, document | {"baseTimeNanoseconds": 10**18})
    assert capture.frame["start_ns"].iloc[0] == 10**18 + 1_003_000


@pytest.mark.parametrize("share", [0.05, 0.3, 0.5, 0.9, 0.999])
def test_a_trace_that_is_cut_short(tmp_path, monkeypatch, document, share):
    monkeypatch.setattr(trace_file, "CHUNK_BYTES", 500)
    text = json.dumps(document).encode()
    with pytest.raises(FusionscopeError, match="is cut short; copy it again"):
        read(tmp_path, text[: int(share * len(text))])


def without(document, *categories):
    return document | {"traceEvents": [e for e in document["traceEvents"] if e["cat"] not in categories]}


def changed(document, **fields):
    return document | {"traceEvents": [event | fields for event in document["traceEvents"]]}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda _: b"", "the file is empty"),
        (lambda _: {"name": "a package"}, 'no "traceEvents".*export_chrome_trace'),
        (lambda whole: whole["traceEvents"], 'no "traceEvents"'),
        (lambda _: {"traceEvents": []}, "no device events.*ProfilerActivity.CUDA"),
        (lambda _: {"traceEvents": [1, 2]}, "not a trace of torch.profiler"),
        (lambda whole: without(whole, "kernel"), "no device events.*add ProfilerActivity.CUDA"),
        (lambda whole: without(whole, "kernel", "cuda_runtime"), "its machine has a GPU"),
        (lambda whole: changed(whole, dur=-3), "no valid ts or dur"),
        (lambda whole: changed(whole, ts=1e300), "no valid ts or dur"),
        (lambda whole: changed(whole, ts="soon"), r"Expected `float`, got `str`"),
        (lambda whole: json.dumps(whole).replace('"ph"', "ph", 9).encode(), "is damaged"),
        (lambda _: b'{"traceEvents": [{"a": ' + b"[" * 200_000, "nested past the limit"),
    ],
)
def test_bad_input_gets_one_line_with_its_cause(tmp_path, document, damage, cause):
    with pytest.raises(FusionscopeError, match=cause) as error:
        read(tmp_path, damage(document))
    assert "\n" not in str(error.value)


def test_an_event_without_end_is_refused_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(trace_file, "CHUNK_BYTES", 100)
    monkeypatch.setattr(trace_file, "MAX_PART_BYTES", 1000)
    with pytest.raises(FusionscopeError, match="one event is past the limit"):
        read(tmp_path, b'{"traceEvents": [{"name": "' + b"x" * 9000)


@pytest.mark.parametrize("shapes", [7, [[-1, 4]], [[2**70]], [["a"]], [[[1], 2]], [[2, 2], [3]]])
def test_shapes_that_make_no_sense_are_unknown(tmp_path, document, shapes):
    for event in document["traceEvents"]:
        event["args"] |= {"Input Dims": shapes}
    capture = read(tmp_path, document)
    assert capture.compute_us == 100
    assert all(tensor.shape is None for tensor in capture.tensors(0)[0] or ())


def test_a_trace_beside_its_own_gzip_is_one_capture(tmp_path, document):
    read(tmp_path, document)
    read(tmp_path, gzip.compress(json.dumps(document).encode()), "step.pt.trace.json.gz")
    assert len(load(tmp_path)) == 1
