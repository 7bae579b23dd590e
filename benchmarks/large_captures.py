"""Large captures for the benchmark: a given one repeated, and two made-up worst cases."""

import csv
import random
import sys
from decimal import Decimal
from itertools import count, islice
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "fixtures"))
from made_up import Kernel, cube, layer, write_capture, write_rows


def _file(folder):
    return folder / "ASCEND_PROFILER_OUTPUT" / "kernel_details.csv"


def repeated(source, folder, size, *, fuse=False):
    """Whole copies, each a later step. With `fuse`, every Add and the RmsNorm after it become one kernel."""
    with source.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    step, start, duration = (header.index(title) for title in ("Step Id", "Start Time(us)", "Duration(us)"))
    copies = round(size / len(rows))
    if fuse:
        rows = list(_fused(rows, header))
    starts = [Decimal(row[start].strip()) for row in rows]
    span = starts[-1] + Decimal(rows[-1][duration]) - starts[0] + 100

    def all_rows():
        for copy in range(copies):
            for row, began in zip(rows, starts, strict=True):
                row = row.copy()
                row[step], row[start] = int(row[step]) + 100 * copy, f"{began + copy * span}\t"
                yield row

    write_rows(_file(folder), all_rows(), header)
    return folder


def _fused(rows, header):
    name, op = header.index("Name"), header.index("Type")
    operands = [at for at, title in enumerate(header) if title.startswith(("Input ", "Output "))]
    for previous, row, following in zip([rows[-1], *rows], rows, [*rows[1:], rows[0]], strict=False):
        if (previous[op], row[op]) == ("Add", "RmsNorm"):
            fused = [cell if at not in (name, op) else "AddRmsNorm" for at, cell in enumerate(row)]
            for at in operands:  # it takes one more tensor, and gives the sum too
                fused[at] = row[at].split(";")[0] + ";" + row[at].lstrip('"')
            yield fused
        elif (row[op], following[op]) != ("Add", "RmsNorm"):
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
