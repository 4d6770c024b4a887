"""LFM2's mixtures of experts, whose first layers are dense."""

from engine.kernels.interface import Routing
from engine.models.families import lfm2
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_ROUTER = {"router": "feed_forward.gate", "choice_bias": "feed_forward.expert_bias"}
NAMES = lfm2.NAMES | _ROUTER | expert_names("feed_forward.experts.{}", "w1", "w3", "w2")
OTHER_NAMES = *stack_names("feed_forward"), expert_names("feed_forward", prefix="")  # the last are MLX's
_EPS = 1e-6


def describe(model: ModelConfig) -> ModelSpec:
    text = model.text
    weighing = {"normalize": text.norm_topk_prob, "eps": _EPS, "scale": float(text.routed_scaling_factor)}
    routing = Routing(text.num_experts, text.num_experts_per_tok, "sigmoid", **weighing)
    experts = Experts(DenseMlp(text.moe_intermediate_size), routing, text.use_expert_bias)
    layers = [
        Layer(mixer, DenseMlp(text.intermediate_size) if index < text.num_dense_layers else experts)
        for index, mixer in enumerate(lfm2.mixers(model))
    ]
    return model.spec(layers, names=NAMES, other_names=OTHER_NAMES, norm_eps=text.norm_eps)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    dense = file.size("leading_dense_block_count", 0, least=0)
    mlps = [file.dense(index) if index < dense else file.experts(index, "sigmoid", eps=_EPS) for index in file.layers]
    return file.spec(map(Layer, lfm2.gguf_mixers(file), mlps), lfm2.GGUF_NAMES)


FAMILY = Family(
    ("lfm2_moe",), describe, windows=False, layer_types=lfm2.LAYER_TYPES, gguf={"lfm2moe": describe_gguf}, names=NAMES
)
