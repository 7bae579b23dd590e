"""Find a chain that the user names, whether or not the rules drew it."""

from __future__ import annotations

from collections.abc import Sequence

from pytest_fusionscope.base.errors import FusionscopeError
from pytest_fusionscope.capture.kernels import Kernel
from pytest_fusionscope.capture.pieces import MAX_LOOKBACK
from pytest_fusionscope.dataflow.declared_links import bridging_links
from pytest_fusionscope.dataflow.graph import Graph, Members
from pytest_fusionscope.dataflow.ring import Ring


def split_chain(chain: str) -> tuple[str, ...]:
    ops = tuple(op.strip() for op in chain.split("+"))
    if not all(ops):
        raise FusionscopeError(
            f"{chain!r} has an empty member; join operator names with '+', as in 'Add+RmsNorm'"
        )
    return ops


def is_named(wanted: str, op: str, name: str = "") -> bool:
    return wanted.lower() in (op.lower(), name.lower())


def find_chain(graph: Graph, ops: Sequence[str], block: Ring) -> list[Members]:
    """Disjoint sites that start in the first repeat. Linked sites displace merely adjacent ones."""
    sites: list[Members] = []
    taken: set[int] = set()
    for start in range(block.length):
        site = _site_from(graph, ops, start, block.length)
        if site and taken.isdisjoint(block.folded(site)):
            sites.append(site)
            taken |= block.folded(site)
    linked = [site for site in sites if not bridging_links(graph, site)]
    return linked or sites


def _site_from(graph: Graph, ops: Sequence[str], start: int, block_length: int) -> Members | None:
    def matches(kernel: Kernel, wanted: str) -> bool:
        return is_named(wanted, kernel.op, kernel.name)

    if not matches(graph.kernels[start], ops[0]):
        return None
    members = [start]
    end = min(len(graph), start + min(block_length, MAX_LOOKBACK))
    for wanted in ops[1:]:
        named = [p for p in range(members[-1] + 1, end) if matches(graph.kernels[p], wanted)]
        linked = (p for p in named if any(link.firm and link.producer in members for link in graph.inputs[p]))
        chosen = next(linked, None)
        # The next kernel may be a second input of a later member, and so have no link yet.
        if named[:1] == [members[-1] + 1] and (chosen is None or len(members) + 1 < len(ops)):
            chosen = named[0]
        if chosen is None:
            return None
        members.append(chosen)
    return tuple(members)
