"""Rule 1 from call stacks: any link between two kernels that one call of a function launched is firm."""

from __future__ import annotations

from dataclasses import replace

from pytest_fusionscope.base.vocabulary import Evidence
from pytest_fusionscope.dataflow.graph import Graph, Link
from pytest_fusionscope.dataflow.link_source import Clues, Linking, LinkSource


def _link(graph: Graph, clues: Clues) -> Linking:
    if not any(graph.origins):
        return Linking(graph)

    def confirmed(link: Link) -> Link:
        producer, consumer = graph.origins[link.producer], graph.origins[link.consumer]
        same_call = (
            link.producer >= 0 and producer and consumer and consumer.call and producer.call == consumer.call
        )
        return link._replace(evidence=Evidence.CODE, firm=True) if same_call else link

    return Linking(replace(graph, inputs=[tuple(map(confirmed, links)) for links in graph.inputs]))


CALL_STACKS = LinkSource("call stacks", rank=20, link=_link)
