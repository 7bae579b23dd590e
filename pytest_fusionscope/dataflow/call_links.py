"""The evidence `call`: one library call may launch helpers round its main kernel."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

from pytest_fusionscope.base.tensors import Tensor
from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.dataflow.graph import Link

# These only gather a strided input, so they always stand before their main kernel.
_GATHERERS = frozenset({"@slice", "broadcastto", "transpose"})
_HELPERS = _GATHERERS | {"cast", "@layout", "viewcopy", "memset"}


def call_links(kernels: Sequence[Kernel]) -> Iterator[Link]:
    for api, run in groupby(range(len(kernels)), key=lambda position: kernels[position].launch.call):
        if api and len(positions := list(run)) > 1:
            yield from _links_in_run(kernels, positions)


def _links_in_run(kernels: Sequence[Kernel], run: list[int]) -> Iterator[Link]:
    """The run may be several calls of one API, end to end."""
    mains = [position for position in run if not kernels[position].words & _HELPERS]
    if not mains:
        return
    helpers = [p for p in run if kernels[p].words & _HELPERS and "memset" not in kernels[p].words]
    yield from _feeding(kernels, [p for p in helpers if p < mains[0]], mains[0])
    for earlier, later in pairwise(mains):
        between = helpers[bisect(helpers, earlier) : bisect(helpers, later)]
        taking = _taking(kernels, earlier, [p for p in between if not kernels[p].words & _GATHERERS])
        feeding = _feeding(kernels, between, later)
        # A helper that fits both calls is left to the shapes, unless it can only be a gatherer.
        took, fed = {link.consumer for link in taking}, {link.producer for link in feeding}
        blind = [p for p in between if kernels[p].inputs is None and not kernels[p].words & _GATHERERS]
        yield from (link for link in taking if link.consumer not in fed)
        yield from (link for link in feeding if link.producer not in took and link.producer not in blind)
    yield from _taking(kernels, mains[-1], [p for p in helpers if p > mains[-1]])


def _feeding(kernels: Sequence[Kernel], helpers: list[int], main: int) -> list[Link]:
    """Each helper feeds the main kernel, or a later helper. They prepare the inputs in order."""
    links: list[Link] = []
    free = _slots(kernels, main)[::-1]
    for helper in reversed(helpers):
        outputs = kernels[helper].outputs
        if outputs is None or kernels[main].inputs is None:
            links.append(Link(helper, main, Evidence.CALL, True))
        elif found := next((each for each in free if _same_size(each[2], outputs[0])), None):
            free.remove(found)
            links.append(Link(helper, found[0], Evidence.CALL, True, 0, found[1]))
            free += _slots(kernels, helper)[:1]
    return links


def _taking(kernels: Sequence[Kernel], main: int, helpers: list[int]) -> list[Link]:
    """Each helper takes a result of the main kernel, or of the helper before it."""
    links: list[Link] = []
    free = [(main, slot, tensor) for slot, tensor in enumerate(kernels[main].outputs or ())]
    for helper in helpers:
        if kernels[helper].inputs is None or kernels[main].outputs is None:
            links.append(Link(main, helper, Evidence.CALL, True))
            continue
        fits = (
            (made, read) for made in free for read in _slots(kernels, helper) if _same_size(made[2], read[2])
        )
        if found := next(fits, None):
            free.remove(found[0])
            links.append(Link(found[0][0], helper, Evidence.CALL, True, found[0][1], found[1][1]))
            free += [(helper, 0, tensor) for tensor in (kernels[helper].outputs or ())[:1]]
    return links


def _slots(kernels: Sequence[Kernel], position: int) -> list[tuple[int, int, Tensor]]:
    return [(position, slot, each) for slot, each in enumerate(kernels[position].inputs or ()) if each.shape]


def _same_size(one: Tensor, other: Tensor) -> bool:
    return bool(one.shape and other.shape) and (one.dtype, one.elements) == (other.dtype, other.elements)
