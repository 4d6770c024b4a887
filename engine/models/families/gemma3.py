"""Gemma 3's text model."""

from typing import Any

from engine.models.families import llama
from engine.models.gguf_config import FULL, Conversion, GgufConfig
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = llama.NAMES | {
    "mixer_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}


def describe(model: ModelConfig, head_norms: bool = True, softcap: float | None = None) -> ModelSpec:
    """Gemma 2 differs in the further arguments. Gemma 3's code does not apply the config's attn_logit_softcapping."""
    text = model.text
    layers = []
    for layer in model.layers:
        mixer = layer.attention(
            scale=text.query_pre_attn_scalar**-0.5,
            input_bias=text.attention_bias,
            output_bias=text.attention_bias,
            head_norms=head_norms,
            softcap=softcap,
        )
        layers.append(Layer(mixer, layer.dense(text.hidden_activation), post_norms=True))
    return model.spec(
        layers,
        names=NAMES,
        norm_eps=text.rms_norm_eps,
        norm_offset=1.0,
        embedding_scale=text.hidden_size**0.5,
        logit_cap=text.final_logit_softcapping or None,
    )


class GemmaGguf(GgufConfig):
    """The fields that every Gemma has."""

    hidden_activation = "gelu_pytorch_tanh"
    unused_keys: tuple[str, ...] = ("attention.sliding_window",)  # where no layer slides
    layers_of_27b: int | None = None

    def conversion(self) -> Conversion:
        return Conversion(norm_offset_added=True)

    @property
    def sliding_window(self) -> int | None:
        return self.stated_window

    @property
    def final_logit_softcapping(self) -> float | None:
        return self.file.number_if_set("final_logit_softcapping")

    @property
    def query_pre_attn_scalar(self) -> float:
        """No file holds this. It is the size of a head, except in the 27B."""
        if self.num_hidden_layers == self.layers_of_27b:
            return self.hidden_size / self.num_attention_heads
        return self.key_length


class Gemma3Gguf(GemmaGguf):
    """Translates the gemma3 architecture."""

    layers_of_27b = 62

    @property
    def layer_type(self) -> str:
        patterned = self.patterned_type(period=6)
        return patterned if self.sliding_window else FULL

    def sliding_rope(self) -> dict[str, Any]:
        return self.local_rope(self.rotated_size("", self.key_length))


FAMILY = Family(("gemma3_text",), describe, gguf={"gemma3": Gemma3Gguf})
