"""Small instances of public model families, with seeded random weights. Nothing is downloaded.

    step = MODELS["llama"](dtype=torch.float32)
    output = step()

A step sets its own grad mode, and returns the model's main output, or its loss if it trains. `step.model` is
the module. Batch, length, head size and hidden size all differ, so that a swapped axis shows.
Needs torch, transformers and diffusers.
"""

from __future__ import annotations

from functools import partial

import diffusers
import torch
import transformers

BATCH, LENGTH, HEADS, HEAD_SIZE, WIDE, VOCABULARY, LAYERS = 2, 48, 4, 64, 704, 1000, 3
HIDDEN = HEADS * HEAD_SIZE
_ENCODER = {"hidden_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"intermediate_size": WIDE, "num_key_value_heads": HEADS // 2, "head_dim": HEAD_SIZE}
_GEMMA = _GROUPED | {"sliding_window": 20, "query_pre_attn_scalar": 42}


def _unsettled(model):
    """A new model's norm weights are ones and its biases zeros, which would hide a call that drops them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.min() == parameter.max():
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def _transformer(auto_class, kind, dtype, attention=None, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **config)
    return _unsettled(auto_class.from_config(config, dtype=dtype, attn_implementation=attention))


def _inference(model, inputs, output=0):
    def step():
        with torch.no_grad():
            return model(**inputs)[output]

    step.model = model.eval()
    return step


def _training(model, inputs, optimiser=None):
    def step():
        model.zero_grad()
        with torch.enable_grad():
            loss = model(**inputs).loss
            loss.backward()
        if optimiser:
            optimiser.step()
        return loss.detach()

    step.model = model.train()
    if optimiser:
        step()  # an optimiser makes its state in its first step
    return step


def _text(padded=False, length=LENGTH):
    inputs = {"input_ids": torch.randint(3, VOCABULARY, (BATCH, length))}
    if padded:
        inputs["attention_mask"] = torch.ones(BATCH, length, dtype=torch.long)
        inputs["attention_mask"][-1, -11:] = 0
    return inputs


def _images(size, dtype):
    return {"pixel_values": torch.randn(BATCH, 3, size, size, dtype=dtype)}


def _decoder(kind, dtype, **config):
    config = _ENCODER | _TOKENS | {"use_cache": False} | config
    return _transformer(transformers.AutoModelForCausalLM, kind, dtype, **config)


def prefill(kind, dtype=torch.bfloat16, padded=False, **config):
    return _inference(_decoder(kind, dtype, **config), _text(padded))


def language_training(kind, dtype=torch.bfloat16, adamw=False, summed=False, **config):
    model, inputs = _decoder(kind, dtype, **config), _text()
    inputs["labels"] = inputs["input_ids"]
    if summed:
        inputs["num_items_in_batch"] = 90
    return _training(model, inputs, torch.optim.AdamW(model.parameters(), foreach=False) if adamw else None)


def bert(dtype=torch.bfloat16):
    model = _transformer(transformers.AutoModel, "bert", dtype, intermediate_size=WIDE, **_ENCODER, **_TOKENS)
    return _inference(model, _text(padded=True))


def t5(dtype=torch.bfloat16):
    sizes = {"d_model": HIDDEN, "d_kv": HEAD_SIZE, "d_ff": WIDE, "num_heads": HEADS, "num_layers": LAYERS}
    config = sizes | {"vocab_size": VOCABULARY, "feed_forward_proj": "gated-gelu", "use_cache": False}
    model = _transformer(transformers.AutoModelForSeq2SeqLM, "t5", dtype, **config)
    return _inference(model, _text(padded=True) | {"decoder_input_ids": _text(length=40)["input_ids"]})


def swin(dtype=torch.bfloat16):
    config = {"image_size": 56, "embed_dim": 192, "depths": [4, 2], "num_heads": [3, 6]}
    model = _transformer(transformers.AutoModel, "swin", dtype, "eager", **config)
    return _inference(model, _images(56, dtype))


def vit_training(dtype=torch.bfloat16):
    config = _ENCODER | {"intermediate_size": WIDE, "image_size": 56, "patch_size": 8, "num_labels": 10}
    model = _transformer(transformers.AutoModelForImageClassification, "vit", dtype, "eager", **config)
    return _training(model, _images(56, dtype) | {"labels": torch.randint(10, (BATCH,))})


def resnet(dtype=torch.bfloat16):
    config = {"embedding_size": 24, "hidden_sizes": [48, 96], "depths": [3, 3], "num_labels": 10}
    model = _transformer(transformers.AutoModelForImageClassification, "resnet", dtype, **config)
    return _inference(model, _images(56, dtype))


def clip(dtype=torch.bfloat16):
    text = _ENCODER | _TOKENS | {"intermediate_size": WIDE}
    vision = _ENCODER | {"hidden_size": 384, "num_attention_heads": 6, "intermediate_size": 832}
    vision |= {"image_size": 56, "patch_size": 8}
    config = {"text_config": text, "vision_config": vision, "projection_dim": 160}
    model = _transformer(transformers.AutoModel, "clip", dtype, **config)
    return _inference(model, _text(padded=True) | _images(56, dtype), "logits_per_image")


def _diffusion(model_class, dtype, **config):
    """With a default dtype, and not a cast, so that the tables which the class keeps in fp32 stay so."""
    torch.manual_seed(0)
    usual = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        return _unsettled(model_class(**config))
    finally:
        torch.set_default_dtype(usual)


def wan(dtype=torch.bfloat16):
    heads = {"num_attention_heads": 3, "attention_head_dim": 128}
    config = heads | {"num_layers": LAYERS, "ffn_dim": WIDE, "text_dim": 160, "rope_max_seq_len": 32}
    model = _diffusion(diffusers.WanTransformer3DModel, dtype, **config)
    inputs = {
        "hidden_states": torch.randn(1, 16, 3, 8, 10, dtype=dtype),
        "timestep": torch.tensor([500.0]),
        "encoder_hidden_states": torch.randn(1, 36, 160, dtype=dtype),
    }
    return _inference(model, inputs)


def sd_unet(dtype=torch.bfloat16):
    config = {
        "block_out_channels": (128, 192),
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
        "attention_head_dim": (2, 3),  # the class means the number of heads
        "cross_attention_dim": 160,
    }
    model = _diffusion(diffusers.UNet2DConditionModel, dtype, **config)
    inputs = {
        "sample": torch.randn(BATCH, 4, 6, 10, dtype=dtype),
        "timestep": torch.tensor([500.0, 20.0]),
        "encoder_hidden_states": torch.randn(BATCH, 36, 160, dtype=dtype),
    }
    return _inference(model, inputs)


def deberta(dtype=torch.bfloat16):
    config = _ENCODER | {"vocab_size": VOCABULARY, "intermediate_size": WIDE, "relative_attention": True}
    model = _transformer(transformers.AutoModel, "deberta-v2", dtype, pos_att_type=["p2c", "c2p"], **config)
    return _inference(model, _text(padded=True))


def bart_training(dtype=torch.bfloat16):
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": WIDE}
    config = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config |= _TOKENS | {"d_model": HIDDEN, "dropout": 0.0, "use_cache": False}
    model = _transformer(transformers.AutoModelForSeq2SeqLM, "bart", dtype, "eager", **config)
    return _training(model, _text(padded=True) | {"labels": _text(length=40)["input_ids"]})


def vision(kind, dtype=torch.bfloat16, **config):
    return _inference(_transformer(transformers.AutoModel, kind, dtype, **config), _images(56, dtype))


MODELS = {
    "llama": partial(prefill, "llama", **_GROUPED),
    "qwen3-train": partial(language_training, "qwen3", **_GROUPED),
    "gpt2-eager": partial(prefill, "gpt2", attention="eager", padded=True),
    "bert": bert,
    "wan-dit": wan,
    "phi3": partial(
        prefill, "phi3", padded=True, intermediate_size=WIDE, num_key_value_heads=2, partial_rotary_factor=0.5
    ),
    "bloom": partial(prefill, "bloom", padded=True),
    "swin-eager": swin,
    "deepseek-v3-eager": partial(
        prefill,
        "deepseek_v3",
        attention="eager",
        num_hidden_layers=LAYERS + 1,
        first_k_dense_replace=1,
        hidden_size=320,
        intermediate_size=WIDE,
        num_key_value_heads=HEADS,
        q_lora_rank=224,
        kv_lora_rank=160,
        moe_intermediate_size=176,
        n_routed_experts=16,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
    ),
    "sd-unet": sd_unet,
    "gemma3-train": partial(
        language_training,
        "gemma3_text",
        attention="eager",
        adamw=True,
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        **_GEMMA,
    ),
    "summed-loss-train": partial(language_training, "gemma3_text", summed=True, **_GEMMA),
    "gpt-oss-eager": partial(
        prefill,
        "gpt_oss",
        attention="eager",
        num_hidden_layers=4,
        sliding_window=20,
        num_local_experts=8,
        num_experts_per_tok=3,
        **_GROUPED | {"intermediate_size": 176},
    ),
    "t5": t5,
    "gpt-neox": partial(prefill, "gpt_neox", intermediate_size=WIDE, rotary_pct=0.5),
    "gptj": partial(prefill, "gptj", padded=True, rotary_dim=32),
    "mixtral": partial(prefill, "mixtral", padded=True, **_GROUPED | {"intermediate_size": 176}),
    "vit-train-eager": vit_training,
    "resnet": resnet,
    "clip": clip,
    "olmo2-train-eager": partial(language_training, "olmo2", attention="eager", **_GROUPED),
    "falcon-alibi": partial(prefill, "falcon", attention="eager", padded=True, alibi=True, multi_query=False),
    "mpt": partial(prefill, "mpt", padded=True),
    "gemma2-eager": partial(prefill, "gemma2", attention="eager", padded=True, **_GEMMA),
    "granite": partial(prefill, "granite", residual_multiplier=0.3, attention_multiplier=0.02, **_GROUPED),
    "starcoder2-eager": partial(prefill, "starcoder2", attention="eager", padded=True, **_GROUPED),
    "stablelm": partial(prefill, "stablelm", intermediate_size=WIDE, num_key_value_heads=2),
    "qwen2-moe": partial(
        prefill,
        "qwen2_moe",
        num_experts=8,
        moe_intermediate_size=176,
        shared_expert_intermediate_size=WIDE,
        **_GROUPED,
    ),
    "deberta-v2": deberta,
    "bart-train-eager": bart_training,
    "dinov2-eager": partial(vision, "dinov2", attention="eager", image_size=56, patch_size=8, **_ENCODER),
    "mobilenet-v2": partial(vision, "mobilenet_v2", depth_multiplier=0.5),
}
