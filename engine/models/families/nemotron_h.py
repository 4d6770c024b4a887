"""Nemotron-H and Nemotron 3. A layer is just one of Mamba-2, attention without positions, an MLP and experts."""

from typing import Any

from engine.models.families import deepseek_v3
from engine.models.gguf_config import FULL, Conversion, GgufConfig
from engine.models.gguf_metadata import STEMS
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.layers.recurrent import Mamba2, mamba_names, mamba_shape
from engine.models.model_config import Family, LayerConfig, ModelConfig
from engine.models.spec import Layer, ModelSpec, Stems

NAMES = mamba_names("mixer") | {
    "mixer_norm": "norm",
    "query": "mixer.q_proj",
    "key": "mixer.k_proj",
    "value": "mixer.v_proj",
    "attention_output": "mixer.o_proj",
    "mlp_norm": "norm",
    "up": "mixer.up_proj",
    "down": "mixer.down_proj",
    "router": "mixer.gate",
    "choice_bias": "mixer.gate.e_score_correction_bias",
    "expert_up": "mixer.experts.{}.up_proj",
    "expert_down": "mixer.experts.{}.down_proj",
    "shared_up": "mixer.shared_experts.up_proj",
    "shared_down": "mixer.shared_experts.down_proj",
    "to_latent": "mixer.fc1_latent_proj",
    "from_latent": "mixer.fc2_latent_proj",
    "final_norm": "norm_f",
}
OTHER_NAMES = (
    {"expert_up": "mixer.experts.up_proj", "expert_down": "mixer.experts.down_proj"},
    {"expert_up": "mixer.switch_mlp.fc1", "expert_down": "mixer.switch_mlp.fc2"},
)
LAYER_TYPES = {"linear_attention": Mamba2.label, "mlp": "layers without attention", "moe": "layers without attention"}


def describe(model: ModelConfig) -> ModelSpec:
    return model.spec(
        [_layer(model, layer) for layer in model.layers],
        names=NAMES,
        other_names=OTHER_NAMES,
        stems=Stems(embeddings="embeddings"),
        norm_eps=model.text.layer_norm_epsilon,
    )


def _layer(model: ModelConfig, layer: LayerConfig) -> Layer:
    text = layer.text
    if layer.type == FULL:
        return Layer(layer.unrotated(), None)
    if layer.type == "linear_attention":
        model.require("mamba_hidden_act", "silu", "swish")
        return Layer(_mamba(text), None)
    model.require("mlp_hidden_act", "relu2")
    if layer.type == "mlp":
        return Layer(None, DenseMlp(text.intermediate_size, "relu2", text.mlp_bias))
    return Layer(None, _experts(text))


def _mamba(text: Any) -> Mamba2:
    shape = mamba_shape(
        groups=text.n_groups,
        heads=text.mamba_num_heads,
        state_size=text.ssm_state_size,
        head_size=text.mamba_head_dim,
        taps=text.conv_kernel,
        limits=text.time_step_limit,
    )
    return Mamba2(shape, text.layer_norm_epsilon, bias=text.use_bias, taps_bias=text.use_conv_bias)


def _experts(text: Any) -> Experts:
    shared_size = text.moe_shared_expert_intermediate_size
    return Experts(
        DenseMlp(text.moe_intermediate_size, "relu2"),
        deepseek_v3.routing(text),
        choice_bias=True,
        shared=None if shared_size is None else DenseMlp(shared_size, "relu2", text.mlp_bias),
        latent=text.moe_latent_size,
    )


class NemotronGguf(GgufConfig):
    """Translates the nemotron_h and nemotron_h_moe architectures."""

    unused_keys = ("attention.head_count_kv", "expert_", "moe_", "ssm.")  # which a file has even without such layers
    normalizes_by_default = False
    mamba_hidden_act = "silu"
    mlp_hidden_act = "relu2"
    time_step_limit = None  # no file holds it
    use_conv_bias = False  # as for every bias, the tensors decide

    layer_norm_epsilon = GgufConfig.rms_norm_eps
    n_groups = GgufConfig.mamba_n_groups
    mamba_num_heads = GgufConfig.mamba_n_heads
    ssm_state_size = GgufConfig.mamba_d_state
    mamba_head_dim = GgufConfig.mamba_d_head
    conv_kernel = GgufConfig.mamba_d_conv

    def conversion(self) -> Conversion:
        return Conversion(names={"mlp_norm": "attn_norm"}, rates_exponentiated=True, state_norm_in_rows=True)

    @property
    def layer_type(self) -> str:
        if self.has("ssm_in.weight"):
            return "linear_attention"
        if self.has("attn_output.weight"):
            return FULL
        return "moe" if self.has_experts else "mlp"

    @property
    def intermediate_size(self) -> int:
        """Taken from the matrix. Beside experts, or where it supposes that there are some, the converter writes 0."""
        name = f"{STEMS.layers}.{self.layer}.ffn_up.weight"
        if (rows := self.file.rows(name)) is None:
            raise self.file.refusal(f"it has no matrix named {name}")
        return rows

    @property
    def moe_shared_expert_intermediate_size(self) -> int | None:
        return self.shared_expert_intermediate_size or None

    @property
    def moe_latent_size(self) -> int | None:
        return self.file.count("moe_latent_size") or None


FAMILY = Family(
    ("nemotron_h",),
    describe,
    windows=False,
    layer_types=LAYER_TYPES,
    gguf={"nemotron_h": NemotronGguf, "nemotron_h_moe": NemotronGguf},
)
