"""Qwen3's mixtures of experts."""

from typing import Any

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = {"router": "mlp.gate"} | expert_names("mlp.experts.{}")
STACKS = stack_names("mlp")


def mlps(model: ModelConfig, experts: Experts) -> list[DenseMlp | Experts]:
    """The config may keep some layers dense."""
    text, dense = model.text, model.dense(model.text.hidden_act)
    sparse = range(text.decoder_sparse_step - 1, len(model.layer_types), text.decoder_sparse_step)
    sparse_layers = set(sparse) - set(text.mlp_only_layers) if text.num_experts else ()
    return [experts if index in sparse_layers else dense for index in range(len(model.layer_types))]


def describe(model: ModelConfig) -> ModelSpec:
    return spec(model, model.text.norm_topk_prob)


def spec(model: ModelConfig, normalize: bool, **fields: Any) -> ModelSpec:
    text, bias = model.text, model.text.attention_bias
    routing = Routing(text.num_experts, text.num_experts_per_tok, normalize=normalize)
    experts = Experts(model.dense(text.hidden_act, size=text.moe_intermediate_size), routing)
    mixers = [model.attention(kind, input_bias=bias, output_bias=bias, head_norms=True) for kind in model.layer_types]
    layers = map(Layer, mixers, mlps(model, experts))
    return model.spec(layers, names=llama.NAMES | NAMES, other_names=STACKS, norm_eps=text.rms_norm_eps, **fields)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    return file.spec(Layer(file.attention(index, head_norms=True), file.mlp(index)) for index in file.layers)


FAMILY = Family(("qwen3_moe",), describe, gguf={"qwen3moe": describe_gguf}, names=llama.NAMES | NAMES)
