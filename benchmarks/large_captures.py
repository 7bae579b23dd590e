"""Large captures for the benchmark: one step repeated with 3% jitter, regularly or not."""

import csv
import random
import sys
from itertools import count, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from made_up import EPOCH_NS, HEADER, Kernel, capture_rows, cube, layer, write_capture, write_rows

LOST_SHARE = 0.01
_MADE_UP_LAYERS = 176  # about 2,500 kernels a step
_SHAPES = ("Input Shapes", "Output Shapes")


def _step(source):
    """The rows of the source's last step, as dictionaries."""
    if source is None:
        kernels = [Kernel("GatherV2", 40, "9999,64;512", "512,64"), *layer() * _MADE_UP_LAYERS]
        return [dict(zip(HEADER, map(str, row), strict=True)) for row in capture_rows([kernels])]
    with source.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row for row in rows if row.get("Step Id") == rows[-1].get("Step Id")]


def repeated(source, folder, size, kind="clean", *, fuse=False):
    """`kind` is clean, dropped, names, shuffled or experts. `fuse` makes AddRmsNorms."""
    step = _step(source)
    steps, chance = max(3, round(size / len(step))), random.Random(fuse)
    step = list(_fused(step)) if fuse else step
    header = list(dict.fromkeys(("Step Id", *step[0])))

    def rows():
        now_ns = EPOCH_NS
        for number in range(steps):
            for place, row in enumerate(chance.sample(step, len(step)) if kind == "shuffled" else step):
                duration_ns = round(float(row["Duration(us)"]) * chance.uniform(970, 1030))
                timing = {
                    "Start Time(us)": f"{now_ns // 1000}.{now_ns % 1000:03}\t",
                    "Duration(us)": duration_ns / 1000,
                }
                row = row | timing | {"Step Id": number + 1} | _irregular(kind, row, number, place, chance)
                now_ns += duration_ns + chance.randrange(500, 2000)
                if kind != "dropped" or chance.random() >= LOST_SHARE:
                    yield [row[title] for title in header]

    write_rows(folder / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv", rows(), header)


def _irregular(kind, row, number, place, chance):
    if kind == "names" and not place % 3 and not row["Name"].startswith("hcom"):
        return dict.fromkeys(("Name", "Type"), f"triton_poi_fused_{number}_{place}")
    if kind == "experts" and "MatMul" in row["Type"]:  # each gets its own number of tokens
        tokens, load = row["Input Shapes"].strip('"').split(",")[0], str(chance.randrange(100, 4000))
        return {title: row[title].replace(tokens, load) for title in _SHAPES}
    return {}


def _fused(rows):
    operands = [title for title in rows[0] if title.startswith(("Input ", "Output "))]
    for previous, row, following in zip([rows[-1], *rows], rows, [*rows[1:], rows[0]], strict=False):
        if (previous["Type"], row["Type"]) == ("Add", "RmsNorm"):
            # It takes one more tensor, and gives the sum too.
            wider = {title: row[title].split(";")[0] + ";" + row[title].lstrip('"') for title in operands}
            yield row | wider | dict.fromkeys(("Name", "Type"), "AddRmsNorm")
        elif (row["Type"], following["Type"]) != ("Add", "RmsNorm"):
            yield row


def growing_kv(folder, size):
    """Eight layers a step, and a KV length that grows by one at every step."""
    steps = [layer(kv_length=100 + step) * 8 for step in range(size // (8 * len(layer())))]
    return write_capture(folder, steps, step_ids=False)


def no_repeats(folder, size):
    """Short chains of random operators at random shapes."""
    rng = random.Random(0)

    def kernels():
        for _ in count():
            rows, width = rng.randrange(1, 4096), rng.randrange(1, 4096)
            shape = f"{rows},{width}"
            yield cube("MatMulV2", rng.uniform(5, 50), f"{rows},64;64,{width}", shape)
            for op in rng.sample(["Gelu", "Relu", "Cast", "Exp", "Neg", "Tanh", "Abs"], rng.randrange(5)):
                yield Kernel(op, rng.uniform(2, 20), shape, shape)

    return write_capture(folder, [islice(kernels(), size)])
