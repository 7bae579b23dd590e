"""Public models with random weights, each with the edits that its plan asks for on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import transformers
from torch.nn import functional

BATCH, LENGTH, VOCABULARY = 4, 512, 1000


@dataclass
class Live:
    step: Callable
    # By the plan's name for the operator: a function that makes that change.
    edits: dict[str, Callable]


def _model(auto_class, kind, **config):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=VOCABULARY, use_cache=False, **config)
    return auto_class.from_config(config, attn_implementation="eager")


def _inference(model, tokens):
    def step():
        with torch.no_grad():
            return model(tokens)[0]

    model.eval()
    return step


def _modules(model, name):
    return [module for module in model.modules() if type(module).__name__.endswith(name)]


def _fused_attention(model):
    model.set_attn_implementation("sdpa")


def _fused_gelu(model):
    for module in _modules(model, "NewGELUActivation"):
        module.forward = partial(functional.gelu, approximate="tanh")


def gpt2(batch=BATCH, length=LENGTH):
    sizes = {"n_layer": 3, "n_embd": 256, "n_head": 8, "bos_token_id": 0, "eos_token_id": 0}
    model = _model(transformers.AutoModel, "gpt2", **sizes)
    edits = {
        "ScaledDotProductAttention": partial(_fused_attention, model),
        "Gelu": partial(_fused_gelu, model),
    }
    return Live(_inference(model, torch.randint(VOCABULARY, (batch, length))), edits)


def llama(kind="llama", batch=BATCH, length=LENGTH, **other_sizes):
    sizes = {"num_hidden_layers": 3, "hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4}
    model = _model(transformers.AutoModel, kind, **sizes | other_sizes)

    def compiled_norms():
        rms_norm = torch.compile(functional.rms_norm)
        for norm in _modules(model, "RMSNorm"):
            norm.forward = lambda x, norm=norm: rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    def compiled_swiglu():
        swiglu = torch.compile(lambda gate, up: functional.silu(gate) * up)
        for mlp in _modules(model, "MLP"):
            mlp.forward = lambda x, mlp=mlp: mlp.down_proj(swiglu(mlp.gate_proj(x), mlp.up_proj(x)))

    edits = {
        "ScaledDotProductAttention": partial(_fused_attention, model),
        "CompiledRmsNorm": compiled_norms,
        "CompiledSwiGlu": compiled_swiglu,
    }
    return Live(_inference(model, torch.randint(VOCABULARY, (batch, length))), edits)


def bert_training(kind="bert", batch=2, length=256):
    sizes = {"num_hidden_layers": 3, "hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 12}
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model = _model(transformers.AutoModelForMaskedLM, kind, hidden_act="gelu_new", **sizes, **no_dropout)
    tokens = torch.randint(VOCABULARY, (batch, length))
    optimisers = [torch.optim.AdamW(model.parameters(), lr=1e-5)]

    def step():
        model(tokens, labels=tokens).loss.backward()
        optimisers[-1].step()
        optimisers[-1].zero_grad()

    edits = {
        "ScaledDotProductAttention": partial(_fused_attention, model),
        "Gelu": partial(_fused_gelu, model),
        "FusedAdamw": lambda: optimisers.append(torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)),
    }
    return Live(step, edits)


MODELS = {
    "gpt2": gpt2,
    "llama": llama,
    "bert, training": bert_training,
    # These were not looked at while the model for a CPU was written.
    "mistral": partial(
        llama, "mistral", 3, 640, hidden_size=320, num_attention_heads=10, num_key_value_heads=10
    ),
    "gpt2, one long row": partial(gpt2, 1, 1024),
    "electra, training": partial(bert_training, "electra", 3, 320),
}
