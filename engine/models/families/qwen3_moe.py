"""Qwen3's mixtures of experts."""

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = {
    "router": "mlp.gate",
    "expert_gate": "mlp.experts.{}.gate_proj",
    "expert_up": "mlp.experts.{}.up_proj",
    "expert_down": "mlp.experts.{}.down_proj",
}
STACKS = {
    "expert_gate": "mlp.experts.gate_up_proj",
    "expert_up": "mlp.experts.gate_up_proj",
    "expert_down": "mlp.experts.down_proj",
}


def describe(model: ModelConfig) -> ModelSpec:
    text, bias, dense = model.text, model.text.attention_bias, model.dense(model.text.hidden_act)
    routing = Routing(text.num_experts, text.num_experts_per_tok, normalize=text.norm_topk_prob)
    experts, layers = Experts(DenseMlp(text.moe_intermediate_size, dense.activation), routing), []
    for index, kind in enumerate(model.layer_types):
        sparse = index not in text.mlp_only_layers and text.num_experts and (index + 1) % text.decoder_sparse_step == 0
        mixer = model.attention(kind, input_bias=bias, output_bias=bias, head_norms=True)
        layers.append(Layer(mixer, experts if sparse else dense))
    return model.spec(layers, names=llama.NAMES | NAMES, other_names=(STACKS,), norm_eps=text.rms_norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    return file.spec(Layer(file.attention(index, head_norms=True), file.mlp(index)) for index in file.layers)


FAMILY = Family(("qwen3_moe",), describe, gguf={"qwen3moe": describe_gguf})
