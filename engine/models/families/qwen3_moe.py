"""Qwen3's mixtures of experts."""

from engine.kernels.interface import Routing
from engine.models.families import llama
from engine.models.gguf_config import GgufConfig
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names, stack_names
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import Layer, ModelSpec

EXPERT_NAMES = {"router": "mlp.gate"} | expert_names("mlp.experts.{}")
STACKS = stack_names("mlp")


def describe(model: ModelConfig) -> ModelSpec:
    return spec(model, model.text.norm_topk_prob)


def spec(model: ModelConfig, normalize: bool, transposed: tuple[str, ...] = ()) -> ModelSpec:
    """The spec of this family or of Qwen3-VL's mixtures, which differ in the two arguments."""
    text = model.text
    layers = []
    for layer in model.layers:
        mixer = layer.attention(input_bias=text.attention_bias, output_bias=text.attention_bias, head_norms=True)
        mlp: DenseMlp | Experts = experts(layer, normalize) if has_experts(layer) else layer.dense(text.hidden_act)
        layers.append(Layer(mixer, mlp))
    names = llama.NAMES | EXPERT_NAMES
    return model.spec(layers, names=names, other_names=STACKS, transposed=transposed, norm_eps=text.rms_norm_eps)


def has_experts(layer: LayerConfig) -> bool:
    """Whether the layer has experts. The config may keep some layers dense."""
    text = layer.text
    if not text.num_experts or layer.index in text.mlp_only_layers:
        return False
    return bool((layer.index + 1) % text.decoder_sparse_step == 0)


def experts(layer: LayerConfig, normalize: bool) -> Experts:
    text = layer.text
    routing = Routing(text.num_experts, text.num_experts_per_tok, normalize=normalize)
    return Experts(layer.dense(text.hidden_act, size=text.moe_intermediate_size), routing)


class Qwen3MoeGguf(GgufConfig):
    """Translates the qwen3moe architecture. A dense layer shows as one whose `num_experts` is 0."""

    decoder_sparse_step = 1
    mlp_only_layers = ()


FAMILY = Family(("qwen3_moe",), describe, gguf={"qwen3moe": Qwen3MoeGguf})
