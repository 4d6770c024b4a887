"""GLM-4.5 to GLM-4.7: DeepSeek V3's experts and MTP head, with ordinary attention."""

from engine.models.draft_head_spec import with_gguf_head
from engine.models.families import deepseek_v3
from engine.models.gguf_config import GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    own = {"input_bias": model.text.attention_bias, "head_norms": model.text.use_qk_norm}
    return deepseek_v3.spec(model, model.attention("full_attention", True, **own))


def describe_gguf(file: GgufConfig) -> ModelSpec:
    file.pass_over("rope.dimension_sections")  # they differ only in images
    mixers = [file.attention(index, head_norms=file.has(index, "attn_q_norm.weight")) for index in file.layers]
    layers = map(Layer, mixers, deepseek_v3.gguf_mlps(file, "sigmoid"))
    return with_gguf_head(file, file.spec(layers, {"mlp_norm": "post_attention_norm"}))


FAMILY = Family(("glm4_moe",), describe, windows=False, gguf={"glm4moe": describe_gguf}, names=deepseek_v3.NAMES)
