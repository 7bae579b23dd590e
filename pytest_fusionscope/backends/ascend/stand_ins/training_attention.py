"""npu_fusion_attention, the attention operator that has a derivative."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.attention import (
    BAND,
    CAUSAL_FROM_START,
    MASK_AND_BAND,
    Attended,
    Masking,
    as_bnsd,
    attend,
    end_to_end,
    from_bnsd,
    spans,
)
from pytest_fusionscope.backends.ascend.stand_ins.registry import (
    FLOATS,
    Call,
    Gradients,
    derivative,
    has_values,
    not_imitated,
    pull_back,
    require,
    require_dtype,
    stand_in,
)

_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")
_ZERO_HIDDEN_ROWS = 2  # a value of `inner_precise`
_STATISTIC_COPIES = 8  # the device fills a block of 32 bytes with each row's statistic


@dataclass
class _Settings:
    """The arguments that the forward and the backward operator share."""

    heads: int
    layout: str
    pse: Tensor | None
    masking: Masking
    scale: float
    keep_prob: float
    query_ends: list[int] | None
    key_ends: list[int] | None
    seed: int

    def attend(self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None = None) -> Attended:
        query, key, value = self._as_bnsd(query, key, value)
        random = torch.Generator().manual_seed(self.seed)
        if self.layout != "TND":
            self._check_masks(query, key.shape[2])
            return self._attend_whole(query, key, value, sink, random)
        if self.pse is not None:
            not_imitated("pse in layout TND")
        query_spans = spans("actual_seq_qlen", _without_unused(self.query_ends), query.shape[2])
        key_spans = spans("actual_seq_kvlen", _without_unused(self.key_ends), key.shape[2])
        require(len(query_spans) == len(key_spans), "query and key must hold as many sequences")
        mask = self.masking.mask
        if mask is not None and self.masking.mode < CAUSAL_FROM_START:
            longest = [max(span.stop - span.start for span in found) for found in (query_spans, key_spans)]
            require(list(mask.shape) == longest, f"in layout TND, atten_mask must be {longest}")
        sequences = [
            self._attend_whole(query[:, :, rows], key[:, :, columns], value[:, :, columns], sink, random)
            for rows, columns in zip(query_spans, key_spans, strict=True)
        ]
        return end_to_end(sequences, query.shape[2])

    def _as_bnsd(self, query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        layout = self.layout
        require(layout in _LAYOUTS, f"input_layout must be one of {', '.join(_LAYOUTS)}, not {layout!r}")
        require(1 <= self.heads <= 256, f"head_num must be from 1 to 256, not {self.heads}")
        require(key.dim() == query.dim(), "query and key must have one layout")
        query = as_bnsd("query", query, layout, self.heads)
        size = query.shape[3]
        require(1 <= size <= 768, f"the head size must be from 1 to 768, not {size}")
        key_heads = key.shape[-1] // size if "H" in layout else key.shape[layout.index("N")]
        require(key_heads and self.heads % key_heads == 0, "head_num must be a multiple of key's heads")
        key, value = as_bnsd("key", key, layout, key_heads), as_bnsd("value", value, layout, key_heads)
        require(key.shape[0] == query.shape[0], "query and key must have one batch size")
        require(key.shape[:3] == value.shape[:3], "key and value may differ only in their head size")
        require(
            size == key.shape[3] >= value.shape[3], "key's head size must be query's, and value's no more"
        )
        return query, key, value

    def _check_masks(self, query: Tensor, keys: int) -> None:
        batch, heads, queries, _ = query.shape
        if self.pse is not None:
            if queries > 1024 and self.pse.shape[2:] == (1024, keys):
                not_imitated("a pse that is compressed to its last 1024 rows")
            shapes = [[batch, heads, queries, keys], [batch, heads, 1, keys], [1, heads, queries, keys]]
            require(
                list(self.pse.shape) in shapes, f"pse must be one of {shapes}, not {list(self.pse.shape)}"
            )
        mask = self.masking.mask
        if mask is None or self.masking.mode >= CAUSAL_FROM_START:
            return
        shapes = [[*leading, queries, keys] for leading in ([], [1, 1], [batch, 1], [batch, heads])]
        require(list(mask.shape) in shapes, f"atten_mask must be one of {shapes}, not {list(mask.shape)}")
        if self.masking.mode == MASK_AND_BAND and has_values(mask):
            shown_outside = self.masking.outside_band(queries, keys, mask.device) & ~mask.bool()
            require(not shown_outside.any(), "atten_mask must hide all beyond pre_tockens and next_tockens")

    def _attend_whole(
        self, query: Tensor, key: Tensor, value: Tensor, sink: Tensor | None, random: torch.Generator
    ) -> Attended:
        dropout = None
        if self.keep_prob < 1 and has_values(query):
            draws = torch.rand(*query.shape[:3], key.shape[2], generator=random, device="cpu")
            dropout = (draws < self.keep_prob).to(query.device) / self.keep_prob
        # This operator adds pse before it scales.
        bias = None if self.pse is None else self.pse.float() * self.scale
        return attend(query, key, value, self.scale, self.masking, bias=bias, sink=sink, dropout=dropout)


def _without_unused(ends: list[int] | None) -> list[int]:
    """Zeros at the end stand for sequences that are not there."""
    kept = list(ends or ())
    while kept and kept[-1] == 0:
        kept.pop()
    return kept


def _settings(heads: int, layout: str, scale: float, options: dict[str, Any]) -> _Settings:
    mode, keep_prob, layout = options["sparse_mode"], options["keep_prob"], layout.upper()
    require_dtype((torch.bool, torch.uint8), atten_mask=options["atten_mask"])
    require(options["padding_mask"] is None, "padding_mask is not supported")
    require(0 < keep_prob <= 1, f"keep_prob must be above 0 and at most 1, not {keep_prob}")
    require(0 <= mode <= 8, f"there is no sparse_mode {mode}")
    require(options["inner_precise"] in (0, 1, 2), "inner_precise must be 0, 1 or 2")
    require(
        options["softmax_layout"] == "" or options["softmax_layout"] == layout == "TND",
        "softmax_layout may only be 'TND', in layout TND",
    )
    if mode > BAND or options["prefix"]:
        not_imitated("prefixes and split sequences (sparse_mode 5 to 8)")
    query_ends, key_ends = options["actual_seq_qlen"], options["actual_seq_kvlen"]
    require(layout == "TND" or not (query_ends or key_ends), "sequence lengths need layout TND")
    zeroes = options["inner_precise"] == _ZERO_HIDDEN_ROWS
    masking = Masking(options["atten_mask"], mode, options["pre_tockens"], options["next_tockens"], zeroes)
    seed = options["seed"] + options["offset"]
    return _Settings(heads, layout, options["pse"], masking, scale, keep_prob, query_ends, key_ends, seed)


_OPTIONS = (
    "pse",
    "padding_mask",
    "atten_mask",
    "scale",
    "keep_prob",
    "pre_tockens",
    "next_tockens",
    "inner_precise",
    "prefix",
    "actual_seq_qlen",
    "actual_seq_kvlen",
    "sparse_mode",
    "gen_mask_parallel",  # this and the next only choose the stream that draws the dropout mask
    "sync",
    "softmax_layout",
    "sink",
    "dropout_mask",
    "seed",
    "offset",
)


@stand_in(
    "npu_fusion_attention(Tensor query, Tensor key, Tensor value, int head_num, str input_layout, "
    "Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, float scale=1., "
    "float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, int inner_precise=0, "
    "int[]? prefix=None, int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None, '
    "Tensor? dropout_mask=None, int seed=0, int offset=0) -> (Tensor, Tensor, Tensor, Tensor, int, int, int)",
    random=True,
)
def npu_fusion_attention(
    query: Tensor, key: Tensor, value: Tensor, heads: int, layout: str, *rest: Any
) -> tuple[Any, ...]:
    options = dict(zip(_OPTIONS, rest, strict=True))
    sink = options["sink"]
    require_dtype(FLOATS, query=query)
    require_dtype((query.dtype,), key=key, value=value, pse=options["pse"])
    require_dtype((torch.float32,), sink=sink)
    require(sink is None or sink.shape == (heads,), "sink must have one value for each head")
    if options["dropout_mask"] is not None:
        not_imitated("dropout_mask, which holds the bits of the device's own generator")
    # The backward operator draws the same mask again from the seed.
    if options["keep_prob"] < 1 and options["seed"] == 0 and has_values(query):
        options["seed"] = int(torch.randint(1, 2**31, (), device="cpu"))
    settings = _settings(heads, layout, options["scale"], options)
    output, largest, total = settings.attend(query, key, value, sink)
    # The last result is the size of the device's dropout mask, which the stand-in does not keep.
    return (
        from_bnsd(output, settings.layout).to(query.dtype),
        _statistic(largest, settings.layout, options["softmax_layout"]),
        _statistic(total, settings.layout, options["softmax_layout"]),
        query.new_empty(0),
        options["seed"],
        options["offset"],
        0,
    )


def _statistic(rows: Tensor, layout: str, softmax_layout: str) -> Tensor:
    copies = rows.repeat(1, 1, 1, _STATISTIC_COPIES)
    if layout != "TND":
        return copies
    by_token = from_bnsd(copies, "TND")
    # By default the values are in the order NTD, although the shape says TND.
    return by_token if softmax_layout == "TND" else copies.reshape(by_token.shape)


@stand_in(
    "npu_fusion_attention_grad(Tensor query, Tensor key, Tensor value, Tensor dy, int head_num, "
    "str input_layout, *, Tensor? pse=None, Tensor? padding_mask=None, Tensor? atten_mask=None, "
    "Tensor? softmax_max=None, Tensor? softmax_sum=None, Tensor? softmax_in=None, Tensor? attention_in=None, "
    "float scale_value=1., float keep_prob=1., int pre_tockens=2147483647, int next_tockens=2147483647, "
    "int inner_precise=0, int seed=0, int offset=0, int numels=0, int[]? prefix=None, "
    "int[]? actual_seq_qlen=None, int[]? actual_seq_kvlen=None, int sparse_mode=0, "
    'bool gen_mask_parallel=True, bool sync=False, str softmax_layout="", Tensor? sink=None) '
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
def npu_fusion_attention_grad(
    query: Tensor, key: Tensor, value: Tensor, grad: Tensor, heads: int, layout: str, **options: Any
) -> tuple[Tensor, ...]:
    """It runs the forward pass again, where the device reads the statistics that it kept."""
    settings = _settings(heads, layout, options["scale_value"], options)
    sinks = [] if options["sink"] is None else [options["sink"]]
    dquery, dkey, dvalue, *dsinks = pull_back(
        lambda *inputs: from_bnsd(settings.attend(*inputs).output, settings.layout),
        [query, key, value, *sinks],
        grad,
    )
    # The device leaves the gradient of pse unwritten.
    dpse = query.new_empty(0) if settings.pse is None else torch.full_like(settings.pse, torch.nan)
    return dquery, dkey, dvalue, dpse, dsinks[0] if dsinks else query.new_empty(0, dtype=torch.float32)


@derivative("npu_fusion_attention")
def _fusion_attention_gradients(call: Call, grad: Tensor) -> Gradients:
    require(
        call["pse"] is None or not call["pse"].requires_grad,
        "pse needs a gradient, and the device does not compute one",
    )
    output, largest, total, unused, seed, offset, numels = call.results
    passed_on = [name for name in _OPTIONS if name not in ("scale", "dropout_mask", "seed", "offset")]
    dquery, dkey, dvalue, _, dsink = torch.ops.npu.npu_fusion_attention_grad(
        call["query"],
        call["key"],
        call["value"],
        grad,
        call["head_num"],
        call["input_layout"],
        softmax_max=largest,
        softmax_sum=total,
        softmax_in=unused,
        attention_in=output,
        scale_value=call["scale"],
        seed=seed,
        offset=offset,
        numels=numels,
        **{name: call[name] for name in passed_on},
    )
    return {"query": dquery, "key": dkey, "value": dvalue, "sink": None if call["sink"] is None else dsink}
