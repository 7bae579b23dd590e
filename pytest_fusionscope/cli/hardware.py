"""`fusionscope theory` and `fusionscope probe`."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from pytest_fusionscope.base.catalogue import load_catalogue
from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.base.files import json_text, write_atomically
from pytest_fusionscope.base.peaks import load_peaks
from pytest_fusionscope.benefit.probe import MIN_SCALING, probe, torch_device
from pytest_fusionscope.benefit.theory import CaptureTheory, capture_theory
from pytest_fusionscope.capture.discovery import find_sources
from pytest_fusionscope.capture.loading import is_database
from pytest_fusionscope.cli.inputs import captures_at, settings_from
from pytest_fusionscope.cli.running import HOLDS, IMPLAUSIBLE, print_json
from pytest_fusionscope.report.formatting import number, plain
from pytest_fusionscope.report.scope_json import Json
from pytest_fusionscope.report.theory_csv import write_theory_csv


def theory(args: argparse.Namespace) -> int:
    peaks, catalogue = load_peaks(settings_from(args), required=True), load_catalogue()
    assert peaks
    source, *others = find_sources(args.path, catalogue.readers)
    if args.out and others:
        raise FusionscopeError(
            f"{args.path} holds {len(others) + 1} runs, and one CSV takes one; name its folder"
        )
    if args.out and args.out.resolve() in [file.resolve() for file in (*source.files, *source.counter_files)]:
        raise FusionscopeError(f"{args.out} is the capture itself; write the theory to another file")
    theories = [capture_theory(capture, peaks) for capture in captures_at(args.path, catalogue)]
    if args.out:
        write_theory_csv(theories, args.out, from_csv=not source.reader and not is_database(source.files[0]))
    summaries = [_summary(each) for each in theories]
    if args.json:
        print_json({"captures": summaries})
    else:
        print("\n".join(line for summary in summaries for line in _summary_lines(summary)))
    return HOLDS


def _summary(theory: CaptureTheory) -> Json:
    figures = {
        "id": theory.capture.id,
        "unanchored_pct": theory.unanchored_pct,
        "anchored_outside_attention_pct": theory.anchored_pct(outside_attention=True),
        "unanchored_us": theory.unanchored_us,
        "bound_type_checked": theory.cross_checked,
        "bound_type_disagrees": dict(theory.disagreeing.most_common()),
    }
    return dict(plain(figures))


def _summary_lines(summary: Json) -> Iterator[str]:
    yield (
        f"{summary['id']}: {number(summary['unanchored_pct'], unit='%')} of the compute time is unanchored; "
        f"outside attention {number(summary['anchored_outside_attention_pct'], unit='%')} is anchored"
    )
    for why, time_us in summary["unanchored_us"].items():
        yield f"  unanchored, {why}: {time_us:,.1f} us"
    differing = summary["bound_type_disagrees"]
    listed = ", ".join(f"{op} x{count}" for op, count in list(differing.items())[:8])
    yield (
        f"  bound_type disagrees with the counters' memory_bound on {sum(differing.values())} of "
        f"{summary['bound_type_checked']} rows" + (f": {listed}" if listed else "")
    )


def measure_peaks(args: argparse.Namespace) -> int:
    peaks = probe(torch_device(args.device))
    write_atomically(args.out, json_text(peaks))
    if args.json:
        print_json(peaks)
    else:
        print(
            f"{peaks['device']}: {peaks['bw_gbps']:,.1f} GB/s, {peaks['tflops_bf16']:,.3f} TFLOP/s in bf16, "
            f"{peaks['fixed_overhead_us']:.1f} us a launch, "
            f"noise floor {peaks['noise_floor_pct']:.1f}%; wrote {args.out}"
        )
        if not peaks["plausible"]:
            print(
                f"implausible: four times the work took under {MIN_SCALING} times as long, "
                "so --peaks will refuse this file"
            )
    return HOLDS if peaks["plausible"] else IMPLAUSIBLE
