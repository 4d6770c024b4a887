"""GLM-4.5 to GLM-4.7: DeepSeek V3's experts and MTP head, with ordinary attention."""

from engine.models.families import deepseek_v3
from engine.models.gguf_config import Conversion
from engine.models.layers.attention import Attention
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    return deepseek_v3.spec(model, _attention)


def _attention(layer: LayerConfig) -> Attention:
    return layer.attention(partial_rope=True, input_bias=layer.text.attention_bias, head_norms=layer.text.use_qk_norm)


class Glm4MoeGguf(deepseek_v3.DeepseekExpertsGguf):
    """Translates the glm4moe architecture."""

    # RoPE's sections differ only in images.
    unused_keys = (*deepseek_v3.DeepseekExpertsGguf.unused_keys, "rope.dimension_sections")

    def conversion(self) -> Conversion:
        return Conversion(names={"mlp_norm": "post_attention_norm"})

    @property
    def use_qk_norm(self) -> bool:
        return self.has("attn_q_norm.weight")


FAMILY = Family(("glm4_moe",), describe, windows=False, gguf={"glm4moe": Glm4MoeGguf})
