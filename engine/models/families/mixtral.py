"""Mixtral. Its GGUFs have Llama's architecture."""

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_EXPERTS = expert_names("block_sparse_moe.experts.{}", "w1", "w3", "w2")
NAMES = llama.NAMES | _EXPERTS | {"router": "block_sparse_moe.gate"}
OTHER_NAMES = *stack_names("block_sparse_moe"), *stack_names("mlp"), {"router": "mlp.gate"}


def describe(model: ModelConfig) -> ModelSpec:
    layers = []
    for layer in model.layers:
        routing = Routing(layer.text.num_local_experts, layer.text.num_experts_per_tok)
        layers.append(Layer(layer.attention(), Experts(layer.dense(layer.text.hidden_act), routing)))
    return model.spec(layers, names=NAMES, other_names=OTHER_NAMES, norm_eps=model.text.rms_norm_eps)


FAMILY = Family(("mixtral",), describe)
