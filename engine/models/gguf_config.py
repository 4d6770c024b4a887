"""A GGUF's metadata as a family's file sees it, with the parts that most families read alike. Needs no torch."""

import math
import reprlib
from collections.abc import Iterable
from typing import Any, Literal

import msgspec

from config.errors import StartupError
from engine.kernels.interface import Activation, Routing
from engine.kernels.recurrence import Recurrence
from engine.models.checkpoints.gguf.header import Header, TensorInfo
from engine.models.layers.attention import Attention
from engine.models.layers.dense import DenseMlp
from engine.models.layers.experts import Experts
from engine.models.layers.kind import Rope, RopeScaling
from engine.models.layers.recurrent import Mamba2
from engine.models.refusals import check_heads, refusal
from engine.models.spec import Layer, ModelSpec, Stems

STEMS = Stems(embeddings="token_embd", layers="blk", head="output")
_NAMES = {
    "mixer_norm": "attn_norm",
    "mixer_post_norm": "post_attention_norm",
    "query": "attn_q",
    "key": "attn_k",
    "value": "attn_v",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "attention_output": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp_post_norm": "post_ffw_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "router": "ffn_gate_inp",
    "choice_bias": "exp_probs_b.bias",
    "expert_gate": "ffn_gate_exps",
    "expert_up": "ffn_up_exps",
    "expert_down": "ffn_down_exps",
    "shared_router": "ffn_gate_inp_shexp",
    "shared_gate": "ffn_gate_shexp",
    "shared_up": "ffn_up_shexp",
    "shared_down": "ffn_down_shexp",
    "to_latent": "ffn_latent_down",
    "from_latent": "ffn_latent_up",
    "state_input": "ssm_in",
    "taps": "ssm_conv1d",
    "rates": "ssm_a",
    "step_bias": "ssm_dt.bias",
    "skip": "ssm_d",
    "state_norm": "ssm_norm",
    "state_output": "ssm_out",
    "final_norm": "output_norm",
}
_SCORINGS = {"softmax": 1, "sigmoid": 2}  # as expert_gating_func numbers them
_MAX_LAYERS, _MAX_CONTEXT, _MAX_SIZE = 1 << 10, 1 << 26, 1 << 22
# No result depends on these. Qwen1.5's files have use_parallel_residual, though its layers are the usual ones.
_IDLE = {
    "vocab_size",
    "feed_forward_length",  # where every layer has experts
    "tensor_data_layout",
    "use_parallel_residual",
    "attention.value_length",  # checked where a layer has attention
    "rope.freq_base_swa",  # checked where a layer has a window
    "rope.scaling.finetuned",
    "rope.scaling.yarn_attn_factor",  # without YaRN
}
_FEATURES = {
    "expert_count": "experts",
    "final_logit_softcapping": "soft-capping",
    "attn_logit_softcapping": "soft-capping",
    "attention.max_alibi_bias": "ALiBi biases",
}


def yarn_magnitude(stretch: float, rate: float = 1.0) -> float:
    """YaRN's usual factor on cosines and sines, for a context that is `stretch` times the original."""
    return 1 + 0.1 * rate * math.log(max(stretch, 1))


class GgufConfig:
    """Keys are named without the architecture before them. One that no family's code has read is refused."""

    def __init__(self, header: Header, architecture: str, family: str) -> None:
        self._header, self._prefix, self._family = header, f"{architecture}.", family
        self._values = {
            key.removeprefix(self._prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }
        self._read = set(_IDLE)
        self._check_purpose()
        self._blocks = self.size("block_count", most=_MAX_LAYERS)
        self.layers = range(self._blocks - self.size("nextn_predict_layers", 0, 0, self._blocks - 1))
        self.blocks = range(self._blocks)  # its heads for multi-token prediction follow its layers
        self.tensors = dict(header.tensors)
        self.hidden_size = self.size("embedding_length")
        self.heads = self.size("attention.head_count", layer=0)
        self.head_size = self.size("attention.key_length", self.hidden_size // self.heads)
        self.context = self.size("context_length", most=_MAX_CONTEXT)
        self._original_context = self.size("rope.scaling.original_context_length", 0, 0, _MAX_CONTEXT)
        self.rope = self.read_rope()
        if (scaling := self.rope.scaling) and scaling.ramp:  # as for a config, YaRN's factor extends the context
            self.context = max(self.context, min(_MAX_CONTEXT, int(self._original_context * scaling.factor)))

    @property
    def norm_eps(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon", self.get("attention.layer_norm_epsilon"))

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return self._values.get(key, default)

    def pass_over(self, *beginnings: str) -> None:
        """Accepts the keys that begin so, whether or not they are read."""
        self._read.update(key for key in self._values if key.startswith(beginnings))

    def pass_over_tensors(self, layer: int, *beginnings: str) -> None:
        """Leaves out those that the model has no use for."""
        unused = tuple(f"{STEMS.layers}.{layer}.{each}" for each in beginnings)
        self.tensors = {name: info for name, info in self.tensors.items() if not name.startswith(unused)}

    @property
    def model_tensors(self) -> dict[str, TensorInfo]:
        """Without those of its MTP heads."""
        heads = tuple(f"{STEMS.layers}.{index}." for index in self.blocks[len(self.layers) :])
        return {name: info for name, info in self.tensors.items() if not name.startswith(heads)}

    def size(
        self, key: str, default: int | None = None, least: int = 1, most: int = _MAX_SIZE, layer: int | None = None
    ) -> int:
        """With `layer`, the file may also give one for each layer."""
        value = self.get(key, default)
        if layer is not None and isinstance(value, list) and len(value) == self._blocks:
            value = value[layer]
        if type(value) is not int or not least <= value <= most:
            raise self.faulty(key, value, f"a whole number from {least} to {most:,}")
        return value

    def number(self, key: str, default: float | None = None, above: float = 0.0) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not above < value < 1e30:
            raise self.faulty(key, value, f"a finite number above {above:g}")
        return float(value)

    def cap(self, which: Literal["attn", "final"], default: float | None = None) -> float | None:
        key = f"{which}_logit_softcapping"
        return self.number(key, default) if self.get(key, default) else None

    def pattern(self, key: str, period: int) -> list[bool]:
        """The file says so for each layer, or gives the period of the layers for which it is false."""
        if isinstance(listed := self.get(key), list) and len(listed) == len(self.layers):
            return list(map(bool, listed))
        period = self.size(key, period, least=0)
        return [not period or (index + 1) % period != 0 for index in self.layers]

    def sliding_layers(self, period: int) -> list[bool]:
        return self.pattern("attention.sliding_window_pattern", period)

    def key_size(self, ending: str, default: int) -> int:
        """`ending` follows the keys of layers that have a size of their own."""
        size = self.size(f"attention.key_length{ending}", default)
        if self.size(f"attention.value_length{ending}", size) != size:
            raise self.refusal("its keys and its values differ in size")
        return size

    def rotated_size(self, ending: str, head_size: int) -> int:
        key = f"rope.dimension_count{ending}"
        if (dims := self.size(key, head_size, most=head_size)) % 2:
            raise self.faulty(key, dims, "even")
        return dims

    def has(self, layer: int, *tensors: str) -> bool:
        """Any of them."""
        return any(f"{STEMS.layers}.{layer}.{tensor}" in self._header.tensors for tensor in tensors)

    def rows(self, layer: int, tensor: str) -> int:
        """Of a matrix whose size the metadata may not give."""
        name = f"{STEMS.layers}.{layer}.{tensor}"
        if (info := self.tensors.get(name)) is None or len(info.shape) != 2 or not 0 < info.shape[0] <= _MAX_SIZE:
            raise self.refusal(f"it has no matrix named {name}")
        return info.shape[0]

    def fused(self, module: str, *roles: str) -> dict[str, str]:
        """Names for roles that some files keep in one tensor, if this one does."""
        return dict.fromkeys(roles, module) if any(self.has(at, f"{module}.weight") for at in self.layers) else {}

    def kv_heads(self, layer: int) -> int:
        """0 in a layer without attention."""
        return self.size("attention.head_count_kv", self.heads, least=0, layer=layer)

    def window(self) -> int | None:
        return self.size("attention.sliding_window", 0, least=0, most=1 << 32) or None

    def attention(
        self,
        layer: int,
        window: int | None = None,
        rope: Rope | None = None,
        head_size: int | None = None,
        **fields: Any,
    ) -> Attention:
        """With the file's heads and biases, and by default its RoPE. `fields` are the others of `Attention`."""
        head_size = head_size or self.key_size("", self.head_size)
        shape = self.size("attention.head_count", layer=layer), self.kv_heads(layer), head_size
        check_heads(self._family, *shape)
        rope = rope or self.rope
        if window and (local := self.get("rope.freq_base_swa")) and local != rope.theta:
            raise self.faulty("rope.freq_base_swa", local, f"{rope.theta:g}, as for the other layers of this family")
        return Attention(
            *shape,
            window if window and window < self.context else None,
            rope,
            input_bias=self.has(layer, "attn_q.bias", "attn_qkv.bias"),
            output_bias=self.has(layer, "attn_output.bias"),
            **fields,
        )

    def unrotated(self, layer: int, **fields: Any) -> Attention:
        return msgspec.structs.replace(self.attention(layer, **fields), rope=None)

    def dense(self, layer: int, activation: Activation = "silu") -> DenseMlp:
        return DenseMlp(self.size("feed_forward_length", layer=layer), activation, self.has(layer, "ffn_up.bias"))

    def experts(
        self,
        layer: int,
        scoring: Literal["softmax", "sigmoid"] = "softmax",
        activation: Activation = "silu",
        normalize: bool = True,
        eps: float = 0.0,
    ) -> Experts:
        """The arguments are what llama.cpp's code, rather than the file, says of the architecture."""
        if self.get("expert_gating_func") not in (None, 0, _SCORINGS[scoring]):
            raise self.faulty("expert_gating_func", self.get("expert_gating_func"), f"{_SCORINGS[scoring]} ({scoring})")
        groups = self.size("expert_group_count", 0, least=0) or 1
        routing = Routing(
            self.size("expert_count"),
            self.size("expert_used_count", layer=layer),
            scoring,
            groups,
            self.size("expert_group_used_count", 0, least=0) or groups,
            bool(self.get("expert_weights_norm", normalize)),
            eps,
            self.number("expert_weights_scale") if self.get("expert_weights_scale") else 1.0,
        )
        size = self.size("expert_feed_forward_length", 0, least=0, layer=layer)
        shared = self.size("expert_shared_feed_forward_length", 0, least=0)
        return Experts(
            DenseMlp(size or self.size("feed_forward_length", layer=layer), activation),
            routing,
            self.has(layer, _NAMES["choice_bias"]),
            DenseMlp(shared, activation, self.has(layer, "ffn_up_shexp.bias")) if shared else None,
            bool(shared) and self.has(layer, "ffn_gate_inp_shexp.weight"),
            self.size("moe_latent_size", 0, least=0) or None,
        )

    def mlp(self, layer: int) -> DenseMlp | Experts:
        """For a family with the usual routing, in which a layer may be either."""
        return self.experts(layer) if self.has(layer, "ffn_gate_inp.weight") else self.dense(layer)

    def recurrence(self, delta: bool, tiled: bool = False) -> Recurrence:
        """Gated delta's sizes go by Mamba's names. It norms each head, and Mamba-2 each group."""
        groups, heads, values = (self.size(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
        if values % heads:
            raise self.faulty("ssm.inner_size", values, f"a multiple of its {heads} heads")
        sizes = self.size("ssm.state_size"), values // heads, self.size("ssm.conv_kernel")
        return Recurrence(delta, groups, heads, *sizes, values // (heads if delta else groups), tiled)

    def mamba(self, layer: int) -> Mamba2:
        biases = self.has(layer, "ssm_in.bias"), self.has(layer, "ssm_conv1d.bias")
        return Mamba2(self.recurrence(False), self.norm_eps, *biases, log_rates=False, norm_rows=True)

    def spec(self, layers: Iterable[Layer], names: dict[str, str] | None = None, **fields: Any) -> ModelSpec:
        """`names`, and `fields` of `ModelSpec`, are those in which the family is its own.

        The types of the tensors are left to `gguf_tensors`.
        """
        layers = tuple(layers)
        attending = (index for index, layer in enumerate(layers) if isinstance(layer.mixer, Attention))
        qkv = ["query", "key", "value"] * any(self.has(index, "attn_qkv.weight") for index in attending)
        fused = dict.fromkeys(qkv, "attn_qkv") | self.fused("ffn_gate_up_exps", "expert_gate", "expert_up")
        table = self._header.tensors.get(f"{STEMS.embeddings}.weight")
        if table is None or len(table.shape) != 2 or not 0 < table.shape[0] <= _MAX_SIZE:
            raise self.refusal(f"it has no table of embeddings ({STEMS.embeddings}.weight)")
        spec = ModelSpec(
            family=self._family,
            dtype="bfloat16",
            context=self.context,
            vocab_size=table.shape[0],
            hidden_size=self.hidden_size,
            layers=layers,
            tied_head=f"{STEMS.head}.weight" not in self._header.tensors,
            long_rope_from=self.rope.scaling.long_from if self.rope.scaling else None,
            stems=STEMS,
            names=_NAMES | fused | (names or {}),
            norm_eps=self.norm_eps,
            **fields,
        )
        self._check_unread()
        return spec

    def refusal(self, reason: str) -> StartupError:
        return refusal(self._family, reason)

    def faulty(self, key: str, value: Any, accepted: str) -> StartupError:
        if value is None:
            return self.refusal(f"its metadata lacks {self._prefix}{key}")
        return self.refusal(f"its {self._prefix}{key} is {reprlib.repr(value)}, and must be {accepted}")

    def _check_purpose(self) -> None:
        if self.get("pooling_type"):
            raise self.refusal("it embeds or ranks texts, and does not predict the next token")
        if not self.get("attention.causal", True):
            raise self.refusal("its attention is not causal")
        if any(key.startswith("prism.hadamard.") for key in self._header.metadata):
            raise self.refusal("its matrices need their inputs rotated (prism.hadamard), which the tuned decoder lacks")

    def _check_unread(self) -> None:
        """A value of 0 switches its feature off."""
        unread = [key for key, value in self._values.items() if value and key not in self._read]
        for key, feature in _FEATURES.items():
            if key in unread:
                raise self.refusal(f"it has {feature} ({self._prefix}{key}), which the tuned decoder lacks")
        if unread:
            raise self.refusal(f"it sets {self._prefix + unread[0]!r}, which the tuned decoder does not apply")

    def read_rope(self, truncate: bool = True, magnifies: bool = True) -> Rope:
        """Unless the file says, `truncate` is whether YaRN rounds the ends of its ramp, and `magnifies` whether it
        scales the cosines and sines.
        """
        dims = self.rotated_size("", self.head_size)
        theta, kind = self.number("rope.freq_base", 10_000.0, above=1.0), self.get("rope.scaling.type", "linear")
        if kind not in ("none", "linear", "yarn", "longrope"):
            raise self.faulty("rope.scaling.type", kind, "none, linear, yarn or longrope")
        given = [key for key in ("rope.scaling.factor", "rope.scale_linear") if self.get(key)]
        factor = self.number(given[0]) if given and kind != "none" else 1.0
        magnitude, original = self.number("rope.scaling.attn_factor", 1.0), self._original_context or self.context
        ramp = self._yarn_ramp(theta, dims, original, truncate) if kind == "yarn" else None
        if ramp:
            magnitude *= self._yarn_magnitude(yarn_magnitude(factor) if magnifies else 1.0)
        if "rope_freqs.weight" in self._header.tensors:
            scaling = RopeScaling(factor, magnitude, ramp, ("rope_freqs.weight",))
        elif kind == "longrope" or "rope_factors_long.weight" in self._header.tensors:
            both = "rope_factors_short.weight", "rope_factors_long.weight"
            scaling = RopeScaling(factor, magnitude, ramp, both, original)
        else:
            scaling = RopeScaling(factor, magnitude, ramp)
        return Rope("default", theta, dims, scaling=None if scaling == RopeScaling() else scaling)

    def _yarn_magnitude(self, usual: float) -> float:
        """The factor on cosines and sines, which is `usual` unless the file has a yarn_attn_factor.

        The converter fills that key from a config's attention_factor, which replaces the usual factor, or else from its
        attn_factor, which multiplies it. Models have the second to cancel the usual factor, or beside an
        extrapolation_factor.
        """
        key = "rope.scaling.yarn_attn_factor"
        if not self.get(key):
            return usual
        stated = self.number(key)
        multiplies = math.isclose(stated * usual, 1, rel_tol=1e-3) or self.get("rope.scaling.yarn_ext_factor")
        return stated * usual if multiplies else stated

    def _yarn_ramp(self, theta: float, dims: int, original: int, truncate: bool) -> tuple[float, float]:
        """Its ends are the pairs that turn beta_fast and beta_slow times within the original context."""
        if (share := self.get("rope.scaling.yarn_ext_factor", 1.0)) != 1:
            raise self.faulty("rope.scaling.yarn_ext_factor", share, "1")
        turns = self.number("rope.scaling.yarn_beta_fast", 32.0), self.number("rope.scaling.yarn_beta_slow", 1.0)
        first, last = (dims / 2 * math.log(original / (2 * math.pi * each), theta) for each in turns)
        if self.get("rope.scaling.yarn_truncate", truncate):
            first, last = math.floor(first), math.ceil(last)
        return float(max(first, 0)), float(min(last, dims - 1))
