"""PyTorch's safe softmax: one call whose five kernels always read each other in the same way.

It gives zeros for a row whose logits are all -inf. Its tensors have one shape, so shapes cannot link them.
"""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource

_KERNELS = ("softmax", "equal", "reduceall", "zeroslike", "select")


def _link(graph: Graph, clues: Clues) -> Linking:
    kernels, inputs = graph.kernels, list(graph.inputs)
    starts = [
        start
        for start in range(len(kernels) - len(_KERNELS) + 1)
        if "softmax" in kernels[start].words
        and all(word in kernels[start + step].words for step, word in enumerate(_KERNELS))
        and kernels[start + 4].inputs
    ]
    for softmax in starts:
        equal, is_empty, zeros, select = range(softmax + 1, softmax + 5)
        inputs[equal] = tuple(link._replace(consumer=equal) for link in inputs[softmax])
        inputs[is_empty] = (Link(equal, is_empty, Evidence.CALL, True, 0, 0),)
        operands = enumerate((is_empty, zeros, softmax))
        inputs[select] = tuple(Link(each, select, Evidence.CALL, True, 0, slot) for slot, each in operands)
        # Only the last kernel's result leaves the call.
        for link in graph.outputs[softmax] + graph.outputs[zeros]:
            if select < link.consumer < len(kernels):
                moved = (
                    each._replace(producer=select) if each == link else each for each in inputs[link.consumer]
                )
                inputs[link.consumer] = tuple(moved)
    return Linking(replace(graph, inputs=inputs) if starts else graph)


SAFE_SOFTMAX = LinkSource("PyTorch's safe softmax", rank=50, link=_link, needs_a_line=True)
