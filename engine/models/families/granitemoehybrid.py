"""Granite 4, with or without Mamba-2 layers, experts and RoPE."""

from engine.kernels.interface import Routing
from engine.models.families import granite
from engine.models.gguf_config import FULL, Conversion, GgufConfig
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names
from engine.models.layers.recurrent import Mamba2, mamba_names, mamba_shape
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import Layer, ModelSpec

NAMES = {
    **granite.NAMES,
    **mamba_names("mamba"),
    **expert_names("shared_mlp", *granite.FUSED, prefix=""),
    **expert_names("shared_mlp", *granite.FUSED, prefix="shared_"),
}
OTHER_NAMES = *granite.OTHER_NAMES, expert_names("mlp", prefix="")
LAYER_TYPES = {"linear_attention": Mamba2.label}


def describe(model: ModelConfig) -> ModelSpec:
    layers = [Layer(_mixer(model, layer), _mlp(layer)) for layer in model.layers]
    return granite.spec(model, layers, NAMES, OTHER_NAMES)


def _mixer(model: ModelConfig, layer: LayerConfig) -> Attention | Mamba2:
    text = layer.text
    if layer.type != "linear_attention":
        return granite.attention(layer, rotates=text.position_embedding_type == "rope")
    model.require("hidden_act", "silu", "swish")
    shape = mamba_shape(
        groups=text.mamba_n_groups,
        heads=text.mamba_n_heads,
        state_size=text.mamba_d_state,
        head_size=text.mamba_d_head,
        taps=text.mamba_d_conv,
        limits=text.time_step_limit,
    )
    return Mamba2(shape, text.rms_norm_eps, bias=text.mamba_proj_bias, taps_bias=text.mamba_conv_bias)


def _mlp(layer: LayerConfig) -> DenseMlp | Experts:
    """A model without experts has only what is otherwise the shared expert."""
    text = layer.text
    shared = layer.dense(text.hidden_act, size=text.shared_intermediate_size)
    if not text.num_local_experts:
        return shared
    routing = Routing(text.num_local_experts, text.num_experts_per_tok)
    return Experts(layer.dense(text.hidden_act), routing, shared=shared if shared.size else None)


class GraniteGguf(GgufConfig):
    """Translates the granitehybrid architecture, and granite and granitemoe, which have no Mamba-2 layers."""

    unused_keys = ("ssm.", "expert_used_count")  # which a file has even without such layers
    time_step_limit = None  # no file holds it
    mamba_proj_bias = mamba_conv_bias = False  # as for every bias, the tensors decide

    def conversion(self) -> Conversion:
        return Conversion(
            permuted_rows=True,
            rates_exponentiated=True,
            state_norm_in_rows=True,
            other_sources=(granite.NAMES,),
        )

    @property
    def layer_type(self) -> str:
        return FULL if self.num_key_value_heads else "linear_attention"

    @property
    def position_embedding_type(self) -> str:
        """Whether RoPE is "finetuned" says if it applies."""
        return "rope" if self.file.get("rope.scaling.finetuned", True) else "nope"

    @property
    def intermediate_size(self) -> int:
        return self.moe_intermediate_size

    @property
    def shared_intermediate_size(self) -> int:
        shared = self.shared_expert_intermediate_size
        return shared if shared or self.has_experts else super().intermediate_size

    @property
    def attention_multiplier(self) -> float:
        return self.file.number("attention.scale", self.key_length**-0.5)

    @property
    def embedding_multiplier(self) -> float:
        return self.file.number("embedding_scale", 1.0)

    @property
    def residual_multiplier(self) -> float:
        return self.file.number("residual_scale", 1.0)

    @property
    def logits_scaling(self) -> float:
        return self.file.number("logit_scale", 1.0)


FAMILY = Family(
    ("granitemoehybrid",),
    describe,
    windows=False,
    layer_types=LAYER_TYPES,
    gguf={"granitehybrid": GraniteGguf, "granite": GraniteGguf, "granitemoe": GraniteGguf},
)
