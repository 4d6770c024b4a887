"""DeepSeek V3 and R1, and what is built like them: Kimi K2 and GLM-4.7-Flash."""

import math
from typing import Literal

from msgspec.structs import replace

from engine.kernels.interface import Routing
from engine.models.draft_head_spec import HEAD_ROLES, with_draft_head, with_gguf_head
from engine.models.families import llama, qwen3_moe
from engine.models.gguf_config import GgufConfig
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts, expert_names
from engine.models.layers.latent_attention import LatentAttention
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import Layer, ModelSpec

_ROLES = {  # in safetensors, and in GGUF
    "query_latent": ("q_a_proj", "attn_q_a"),
    "query_latent_norm": ("q_a_layernorm", "attn_q_a_norm"),
    "query_up": ("q_b_proj", "attn_q_b"),
    "latent": ("kv_a_proj_with_mqa", "attn_kv_a_mqa"),
    "latent_norm": ("kv_a_layernorm", "attn_kv_a_norm"),
    "latent_up": ("kv_b_proj", "attn_kv_b"),
}
NAMES = llama.NAMES | qwen3_moe.NAMES | {role: f"self_attn.{names[0]}" for role, names in _ROLES.items()}
NAMES |= expert_names("mlp.shared_experts", prefix="shared_") | {"choice_bias": "mlp.gate.e_score_correction_bias"}
NAMES |= {"key_up": "self_attn.embed_q", "value_up": "self_attn.unembed_out"}  # in place of latent_up, from MLX
GGUF_NAMES = {role: names[1] for role, names in _ROLES.items()} | {"key_up": "attn_k_b", "value_up": "attn_v_b"}
_HEAD_NAMES = dict(zip(HEAD_ROLES, ("eh_proj", "enorm", "hnorm", "shared_head.norm"), strict=True))
_EPS = 1e-20
_GLM_VOCABULARY = 154_880


def describe(model: ModelConfig) -> ModelSpec:
    text, yarn = model.text, model.text.rope_parameters
    sizes = text.num_attention_heads, text.kv_lora_rank, text.q_lora_rank, text.qk_nope_head_dim, text.v_head_dim
    rope = replace(model.rope("full_attention"), dims=text.qk_rope_head_dim)
    growth = yarn.get("mscale_all_dim") if rope.type != "default" else None
    factor = _score_factor(yarn["factor"], 0.1 * growth) if growth else 1.0
    return spec(model, LatentAttention(*sizes, rope, factor, bool(text.rope_interleave), text.attention_bias))


def spec(model: ModelConfig, mixer: Attention | LatentAttention) -> ModelSpec:
    """The MTP head is stored as one more layer."""
    text, count = model.text, model.text.num_hidden_layers
    choice = Routing(text.n_routed_experts, text.num_experts_per_tok, "sigmoid", text.n_group, text.topk_group)
    routing = replace(choice, normalize=bool(text.norm_topk_prob), eps=_EPS, scale=float(text.routed_scaling_factor))
    dense, expert = model.dense(text.hidden_act), model.dense(text.hidden_act, size=text.moe_intermediate_size)
    shared = replace(expert, size=text.n_shared_experts * expert.size) if text.n_shared_experts else None
    experts = Experts(expert, routing, choice_bias=True, shared=shared)
    kinds = getattr(text, "mlp_layer_types", None)
    sparse = [kind == "sparse" for kind in kinds] if kinds else [i >= text.first_k_dense_replace for i in range(count)]
    layers = [Layer(mixer, experts if each else dense) for each in sparse]
    plain = model.spec(layers, names=NAMES, other_names=qwen3_moe.STACKS, norm_eps=text.rms_norm_eps)
    block, announced = f"model.layers.{count}.", bool(getattr(text, "num_nextn_predict_layers", 0))
    return with_draft_head(plain, _HEAD_NAMES, block, block, announced)


def describe_gguf(file: GgufConfig) -> ModelSpec:
    """Older files have one matrix for the keys and values of all heads, and some have that beside the newer two."""
    file.pass_over("attention.head_count_kv")
    rope, factor, split = file.rope, 1.0, not file.has(0, "attn_kv_b.weight")
    if file.get("rope.scaling.yarn_log_multiplier") and rope.scaling and rope.scaling.ramp:
        factor = _score_factor(rope.scaling.factor, file.number("rope.scaling.yarn_log_multiplier"))
        rope = file.read_rope(magnifies=False)
    ranks = file.size("attention.kv_lora_rank"), file.size("attention.q_lora_rank", 0, least=0) or None
    keys, values = (
        file.size(f"attention.{part}_length_mla", file.get(f"attention.{part}_length")) for part in ("key", "value")
    )
    mixer = LatentAttention(file.heads, *ranks, keys - rope.dims, values, rope, factor, split=split)
    for index in () if split else file.blocks:
        file.pass_over_tensors(index, "attn_k_b.", "attn_v_b.")
    # The first files of GLM-4.7-Flash do not name their scoring, and neither do DeepSeek V2's, which have the other.
    sigmoid = file.get("expert_gating_func") == 2 or file.get("vocab_size") == _GLM_VOCABULARY
    layers = [Layer(mixer, mlp) for mlp in gguf_mlps(file, "sigmoid" if sigmoid else "softmax")]
    return with_gguf_head(file, file.spec(layers, GGUF_NAMES))


def gguf_mlps(file: GgufConfig, scoring: Literal["softmax", "sigmoid"]) -> list[DenseMlp | Experts]:
    dense, shared = (file.size(key, 0, least=0) for key in ("leading_dense_block_count", "expert_shared_count"))
    file.pass_over("expert_")  # which a file has even without such layers

    def experts(index: int) -> Experts:
        routed = file.experts(index, scoring, normalize=False, eps=_EPS)
        return replace(routed, shared=DenseMlp(shared * routed.expert.size)) if shared else routed

    return [file.dense(index) if index < dense else experts(index) for index in file.layers]


def _score_factor(stretch: float, growth: float) -> float:
    """Here YaRN sharpens the whole of each score, and not only its rotated part."""
    return (1 + growth * math.log(max(stretch, 1))) ** 2


FAMILY = Family(
    ("deepseek_v3", "glm4_moe_lite"),
    describe,
    windows=False,
    generic_lacks=LatentAttention.label,
    gguf={"deepseek2": describe_gguf},
    names=NAMES,
)
