"""npu_fused_infer_attention_score, and its second version, which renames arguments and adds sinks."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pytest_fusionscope.backends.ascend.stand_ins.attention import (
    BAND,
    CAUSAL_FROM_START,
    MASK_ALONE,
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
    HALVES,
    not_imitated,
    require,
    require_dtype,
    stand_in,
)

# After an underscore stands the layout of the result.
_LAYOUTS = ("BSH", "BSND", "BNSD", "BNSD_BSND", "TND", "NTD", "TND_NTD", "NTD_TND")
_LATENT_LAYOUTS = ("BSH_NBSD", "BSND_NBSD", "BNSD_NBSD", "BSH_BNSD", "BSND_BNSD")
# The head sizes of query and value that sequences end to end may have.
_PACKED_SIZES = [(128, 128), (192, 128), (192, 192)]
_TREE_MASK = 9  # a value of `sparse_mode`
_RENAMED_IN_V2 = {
    "actual_seq_qlen": "actual_seq_lengths",
    "actual_seq_kvlen": "actual_seq_lengths_kv",
    "num_query_heads": "num_heads",
    "softmax_scale": "scale",
    "return_softmax_lse": "softmax_lse_flag",
}
_IMITATED = {
    *_RENAMED_IN_V2.values(),
    *("pse_shift", "atten_mask", "block_table", "block_size", "query_rope", "key_rope", "learnable_sink"),
    *("num_key_value_heads", "pre_tokens", "next_tokens", "input_layout", "sparse_mode", "inner_precise"),
}


@stand_in(
    "npu_fused_infer_attention_score(Tensor query, Tensor key, Tensor value, *, Tensor? pse_shift=None, "
    "Tensor? atten_mask=None, SymInt[]? actual_seq_lengths=None, SymInt[]? actual_seq_lengths_kv=None, "
    "Tensor? dequant_scale1=None, Tensor? quant_scale1=None, Tensor? dequant_scale2=None, "
    "Tensor? quant_scale2=None, Tensor? quant_offset2=None, Tensor? antiquant_scale=None, "
    "Tensor? antiquant_offset=None, Tensor? key_antiquant_scale=None, Tensor? key_antiquant_offset=None, "
    "Tensor? value_antiquant_scale=None, Tensor? value_antiquant_offset=None, Tensor? block_table=None, "
    "Tensor? query_padding_size=None, Tensor? kv_padding_size=None, Tensor? key_shared_prefix=None, "
    "Tensor? value_shared_prefix=None, SymInt[]? actual_shared_prefix_len=None, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? key_rope_antiquant_scale=None, int num_heads=1, float scale=1.0, "
    'int pre_tokens=2147483647, int next_tokens=2147483647, str input_layout="BSH", '
    "int num_key_value_heads=0, int sparse_mode=0, int inner_precise=0, int block_size=0, "
    "int antiquant_mode=0, int key_antiquant_mode=0, int value_antiquant_mode=0, "
    "bool softmax_lse_flag=False) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    return _infer(query, key, value, {**options, "learnable_sink": None}, _PACKED_SIZES)


@stand_in(
    "npu_fused_infer_attention_score_v2(Tensor query, Tensor key, Tensor value, *, Tensor? query_rope=None, "
    "Tensor? key_rope=None, Tensor? pse_shift=None, Tensor? atten_mask=None, SymInt[]? actual_seq_qlen=None, "
    "SymInt[]? actual_seq_kvlen=None, Tensor? block_table=None, Tensor? dequant_scale_query=None, "
    "Tensor? dequant_scale_key=None, Tensor? dequant_offset_key=None, Tensor? dequant_scale_value=None, "
    "Tensor? dequant_offset_value=None, Tensor? dequant_scale_key_rope=None, Tensor? quant_scale_out=None, "
    "Tensor? quant_offset_out=None, Tensor? quant_scale_p=None, Tensor? learnable_sink=None, "
    "int num_query_heads=1, int num_key_value_heads=0, float softmax_scale=1.0, int pre_tokens=2147483647, "
    'int next_tokens=2147483647, str input_layout="BSH", int sparse_mode=0, int block_size=0, '
    "int query_quant_mode=0, int key_quant_mode=0, int value_quant_mode=0, int inner_precise=0, "
    "bool return_softmax_lse=False, int? query_dtype=None, int? key_dtype=None, int? value_dtype=None, "
    "int? query_rope_dtype=None, int? key_rope_dtype=None, int? key_shared_prefix_dtype=None, "
    "int? value_shared_prefix_dtype=None, int? dequant_scale_query_dtype=None, "
    "int? dequant_scale_key_dtype=None, int? dequant_scale_value_dtype=None, "
    "int? dequant_scale_key_rope_dtype=None, int? out_dtype=None) -> (Tensor, Tensor)"
)
def npu_fused_infer_attention_score_v2(
    query: Tensor, key: Tensor, value: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    if options["sparse_mode"] == _TREE_MASK:
        not_imitated("a tree mask (sparse_mode 9)")
    renamed = {_RENAMED_IN_V2.get(name, name): given for name, given in options.items()}
    return _infer(query, key, value, renamed, [(64, 64), *_PACKED_SIZES])


def _infer(
    query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], packed_sizes: list[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    _check_options(query, key, value, options)
    layout, _, result_layout = options["input_layout"].partition("_")
    is_packed, is_latent = "T" in layout, options["query_rope"] is not None
    query = as_bnsd("query", query, layout, options["num_heads"])
    key, value = _cached("key", key, layout, options), _cached("value", value, layout, options)
    sizes = query.shape[3], value.shape[3]
    require(key.shape[3] == sizes[0] <= 512, "query and key must have one head size, of at most 512")
    require(key.shape[:3] == value.shape[:3], "key and value must have one shape")
    require(is_packed or sizes[0] == sizes[1], "key and value must have one shape")
    if is_latent:
        query, key = _with_rope(query, key, layout, options)
    elif is_packed:
        require(
            sizes in packed_sizes, f"in {layout}, head sizes of query and value are one of {packed_sizes}"
        )
    is_decode = not is_packed and query.shape[2] == 1
    if not is_decode or options["pse_shift"] is not None:
        require(sizes[0] % 16 == 0, f"the head size must be a multiple of 16, not {sizes[0]}")
    if is_decode:
        require(options["input_layout"] != "BNSD_BSND", "layout BNSD_BSND needs more than one query position")
        require(options["inner_precise"] < 2, "with one query position, inner_precise must be 0 or 1")
        require(key.shape[2] <= 262_144, "with one query position, there are at most 262,144 keys")
    if options["learnable_sink"] is not None:
        require(is_packed, "learnable_sink needs layout TND or NTD_TND")
        require(sizes[1] <= 128, "learnable_sink needs a value head size of at most 128")

    # With one query position the mode is ignored, and the mask is read as it stands.
    mode = MASK_ALONE if is_decode and not is_latent else options["sparse_mode"]
    zeroes = options["inner_precise"] >= 2
    masking = Masking(options["atten_mask"], mode, options["pre_tokens"], options["next_tokens"], zeroes)
    attend_all = _attend_packed if is_packed else _attend_batch
    output, largest, total = attend_all(query, key, value, masking, options)
    lse = output.new_empty(0)
    if options["softmax_lse_flag"]:
        lse = from_bnsd(largest + total.log(), "TND" if is_packed else "BNSD")
    return from_bnsd(output, result_layout or layout).to(query.dtype), lse


def _check_options(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> None:
    for name, given in options.items():
        is_default = given is None or (name.endswith("_mode") and given == 0)
        if name not in _IMITATED and not is_default:
            not_imitated(f"{name}, nor any quantised, left-padded or shared-prefix mode")
    require_dtype(HALVES, query=query)
    of_query_dtype = {name: options[name] for name in ("pse_shift", "query_rope", "key_rope")}
    require_dtype((query.dtype,), key=key, value=value, **of_query_dtype)
    require_dtype((torch.bool, torch.int8, torch.uint8), atten_mask=options["atten_mask"])
    layout, mode, heads = options["input_layout"], options["sparse_mode"], options["num_heads"]
    require(layout in _LAYOUTS + _LATENT_LAYOUTS, f"there is no input_layout {layout!r}")
    require(layout in _LAYOUTS or options["query_rope"] is not None, f"layout {layout} needs query_rope")
    require((options["query_rope"] is None) == (options["key_rope"] is None), "give both ropes, or neither")
    require(0 <= mode <= BAND, f"there is no sparse_mode {mode}")
    require(0 <= options["inner_precise"] <= 3, "inner_precise must be from 0 to 3")
    require(1 <= heads <= 256, f"query must have from 1 to 256 heads, not {heads}")
    group, rest = divmod(heads, options["num_key_value_heads"] or heads)
    most = 64 if options["query_rope"] is None else 128
    require(rest == 0 and 1 <= group <= most, f"each head of key must serve as many of query, up to {most}")
    if (sink := options["learnable_sink"]) is not None:
        require_dtype((torch.bfloat16,), learnable_sink=sink)
        require(sink.shape == (heads,), "learnable_sink must have one value for each head")


def _cached(name: str, tensor: Tensor, layout: str, options: dict[str, Any]) -> Tensor:
    """Keys or values as [B, N, S, D]. A paged cache is gathered into one row for each sequence."""
    heads, table = options["num_key_value_heads"] or options["num_heads"], options["block_table"]
    if table is None:
        return as_bnsd(name, tensor, layout, heads)
    if tensor.dim() == 5:
        not_imitated("a cache in the NZ format")
    require_dtype((torch.int32,), block_table=table)
    require(table.dim() == 2, "block_table must have a row of blocks for each sequence")
    require(options["actual_seq_lengths_kv"], "a paged cache needs the lengths of its sequences")
    require(tensor.dim() == 3 or layout not in ("BSH", "BSND"), f"in {layout}, a cache is [blocks, size, H]")
    blocks = as_bnsd(name, tensor, "BSH" if tensor.dim() == 3 else "BNSD", heads)
    size = options["block_size"]
    require(blocks.shape[2] == size, f"block_size is {size}, but the blocks of {name} hold {blocks.shape[2]}")
    require(size % 16 == 0 and size <= 1024, "block_size must be a multiple of 16, and at most 1024")
    # Entries past a sequence's end may hold anything, and are cut off later.
    return blocks[table.long().clamp(0, len(blocks) - 1)].transpose(1, 2).flatten(2, 3)


def _with_rope(query: Tensor, key: Tensor, layout: str, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Latent attention keeps the rotated part of each head apart."""
    query_rope = as_bnsd("query_rope", options["query_rope"], layout, options["num_heads"])
    key_rope = _cached("key_rope", options["key_rope"], layout, options)
    require(query.shape[3] in (128, 512), "with query_rope, the head size must be 128 or 512")
    require(query.shape[3] == 128 or key.shape[1] == 1, "with a head size of 512, key must have one head")
    for whole, rope in ((query, query_rope), (key, key_rope)):
        require(rope.shape == (*whole.shape[:3], 64), "a rope has its tensor's shape, with a head size of 64")
    return torch.cat([query, query_rope], -1), torch.cat([key, key_rope], -1)


def _require_mask(masking: Masking) -> None:
    mode = masking.mode
    require(masking.mask is not None or mode == MASK_AND_BAND, f"sparse_mode {mode} needs atten_mask")


def _attend_packed(
    query: Tensor, key: Tensor, value: Tensor, masking: Masking, options: dict[str, Any]
) -> Attended:
    _require_mask(masking)
    require(options["pse_shift"] is None, "sequences that lie end to end take no pse_shift")
    require(
        masking.mask is None or masking.mode >= CAUSAL_FROM_START,
        "sequences that lie end to end take only the triangular mask of sparse_mode 2 to 4",
    )
    query_ends, given = options["actual_seq_lengths"] or [], options["actual_seq_lengths_kv"] or []
    query_spans = spans("the lengths of query", query_ends, query.shape[2])
    require(len(given) == len(query_spans), "query and key must have as many lengths")
    if options["block_table"] is None:
        places = [(0, span) for span in spans("the lengths of key", given, key.shape[2])]
    else:  # here they are lengths, not running sums
        require(len(key) == len(given), "block_table must have a row for each sequence")
        places = [(row, slice(length)) for row, length in enumerate(_lengths(given, len(key), key.shape[2]))]
    sequences = []
    for rows, (row, columns) in zip(query_spans, places, strict=True):
        parts = query[:, :, rows], key[row : row + 1, :, columns], value[row : row + 1, :, columns]
        sequences.append(attend(*parts, options["scale"], masking, sink=options["learnable_sink"]))
    return end_to_end(sequences, query.shape[2])


def _attend_batch(
    query: Tensor, key: Tensor, value: Tensor, masking: Masking, options: dict[str, Any]
) -> Attended:
    batch, heads, queries, _ = query.shape
    keys, bias, mask = key.shape[2], options["pse_shift"], masking.mask
    require(len(key) == batch, "query and key must have one batch size")
    if queries > 1:
        _require_mask(masking)
    # Masks and biases may be padded at their ends.
    if bias is not None:
        fits = bias.dim() == 4 and len(bias) in (1, batch) and bias.shape[1] == heads
        fits = fits and bias.shape[2] >= queries and bias.shape[3] >= keys
        require(fits, f"pse_shift must be [{batch} or 1, {heads}, {queries}, {keys}], not {list(bias.shape)}")
    is_full_mask = mask is not None and masking.mode < CAUSAL_FROM_START
    if is_full_mask:
        masking = replace(masking, mask=_full_mask(mask, batch, queries, keys))
    query_lengths = options["actual_seq_lengths"] if queries > 1 else None
    key_lengths = options["actual_seq_lengths_kv"]
    if not query_lengths and not key_lengths:
        return attend(query, key, value, options["scale"], masking, bias=bias)
    sequences = []
    lengths = zip(_lengths(query_lengths, batch, queries), _lengths(key_lengths, batch, keys), strict=True)
    for row, (used_queries, used_keys) in enumerate(lengths):
        one = slice(row, row + 1)
        parts = query[one, :, :used_queries], key[one, :, :used_keys], value[one, :, :used_keys]
        row_masking = replace(masking, mask=_row(masking.mask, row)) if is_full_mask else masking
        result = attend(*parts, options["scale"], row_masking, bias=_row(bias, row))
        sequences.append(end_to_end([result], queries))
    return Attended(*(torch.cat(parts) for parts in zip(*sequences, strict=True)))


def _full_mask(mask: Tensor, batch: int, queries: int, keys: int) -> Tensor:
    """The mask as [B or 1, 1, queries, keys]."""
    message = f"atten_mask must be [{batch} or 1, 1, {queries}, {keys}], not {list(mask.shape)}"
    if mask.dim() == 2 and queries == 1:
        require(len(mask) == batch, message)
        mask = mask[:, None, None]
    elif mask.dim() in (2, 3):
        mask = mask.reshape(1, -1, *mask.shape[-2:])
    require(mask.dim() == 4 and len(mask) in (1, batch) and mask.shape[1] == 1, message)
    require(mask.shape[2] >= queries and mask.shape[3] >= keys, message)
    return mask


def _lengths(given: list[int] | None, batch: int, most: int) -> list[int]:
    lengths = list(given or [most])
    require(len(lengths) == 1 or len(lengths) >= batch, "give one length, or one for each sequence")
    lengths = (lengths * batch)[:batch]
    require(all(0 <= length <= most for length in lengths), f"the lengths {lengths} must be at most {most}")
    return lengths


def _row(tensor: Tensor | None, row: int) -> Tensor | None:
    return tensor if tensor is None or len(tensor) == 1 else tensor[row : row + 1]
