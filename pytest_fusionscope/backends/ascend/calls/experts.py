"""Mixture of experts: the router, moving tokens to the experts and back, and the expert MatMuls."""

from __future__ import annotations

from pytest_fusionscope.backends.ascend.calls import (
    expert_loop,
    from_experts,
    grouped_products,
    routers,
    to_experts,
)

ENTRIES = (
    *routers.ENTRIES,
    *to_experts.ENTRIES,
    *from_experts.ENTRIES,
    *grouped_products.ENTRIES,
    *expert_loop.ENTRIES,
)
