"""vLLM's flags that are not settings here: why Octavo does not need one, or what to use where it cannot honour it.

Each entry lists whole names, without their dashes, so that a flag which vLLM does not have is never accepted.
"""

from typing import NamedTuple

_WHOLE_LAYERS = "each device runs whole layers"
_SPREAD = "run replicas with `octavo ray`, and spread one model with --pipeline-parallel-size and --ray-address"
_FILES_TELL = "a model's files tell what it is for"
_KINDS = "serve a model that generates, or one that sentence-transformers loads to embed or to rerank"


class Neutral(NamedTuple):
    """A flag that changes nothing at some values, and is refused at any other."""

    values: tuple[str, ...]
    reason: str  # why it is not needed at those values
    advice: str  # what to use in place of another value


NEUTRAL: dict[str, Neutral] = {
    "data-parallel-size decode-context-parallel-size prefill-context-parallel-size "
    "speculative-draft-tensor-parallel-size nnodes": Neutral(("1",), "that is the default", _SPREAD),
    "cpu-offload-gb": Neutral(
        ("0", "0.0"),
        "what does not fit the GPU stays on the CPU by itself",
        "what does not fit the GPU stays on the CPU by itself; to move more, lower --gpu-memory-utilization",
    ),
    "response-role": Neutral(("assistant",), "that is the default", "replies always have the role assistant"),
    "logprobs-mode": Neutral(("raw_logprobs",), "that is the default", "logprobs are always the model's own"),
    "load-format": Neutral(("auto", "safetensors", "gguf"), "the files tell their format", "use safetensors or a GGUF"),
    "config-format": Neutral(("auto", "hf"), "that is the default", "use a model with a config.json, or a GGUF"),
    "tokenizer-mode": Neutral(
        ("auto", "hf"), "that is the default", "use --tokenizer to name one that transformers reads"
    ),
    "runner": Neutral(("auto", "generate", "pooling"), _FILES_TELL, _KINDS),
    "task": Neutral(("auto", "generate", "embed", "embedding", "score"), _FILES_TELL, _KINDS),
    "convert": Neutral(("auto", "none"), "that is the default", _KINDS),
    "max-logprobs": Neutral(
        tuple(map(str, range(21))), "up to 20 are always allowed", "a request may ask for 20 at most"
    ),
}

# The flags that Octavo cannot honour, with what to use instead.
REFUSED: dict[str, str] = {
    "ssl-ca-certs ssl-cert-reqs ssl-certfile ssl-ciphers ssl-keyfile enable-ssl-refresh root-path uds middleware "
    "grpc grpc-port": "put a reverse proxy in front of --host and --port",
    "default-mm-loras": "name the adapter with --lora-modules, and ask for it by that name",
    "hf-token": "set the variable HF_TOKEN",
    "hf-overrides hf-config-path rope-scaling rope-theta model-class-overrides disable-sliding-window": (
        "edit config.json in a local copy of the model"
    ),
    "num-gpu-blocks-override": "use --kv-cache-budget",
    "device-ids": "set the variable CUDA_VISIBLE_DEVICES",
    "code-revision": "use --revision",
    "data-parallel-address data-parallel-backend data-parallel-coordinator-startup-timeout-seconds "
    "data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb data-parallel-rank "
    "data-parallel-rpc-port data-parallel-size-local data-parallel-start-rank data-parallel-supervisor-port "
    "master-addr master-port node-rank headless": _SPREAD,
    "logits-processor-pattern logits-processors masked-token-ids watermark-config": (
        "use logit_bias or bad_words in each request"
    ),
    "io-processor-plugin reasoning-parser-plugin tool-parser-plugin worker-cls worker-extension-cls scheduler-cls "
    "tool-server": "Octavo loads no plug-ins",
    "kv-transfer-config kv-events-config ec-events-config ec-manager-config ec-transfer-config "
    "weight-transfer-config enable-scale-out": "the cache and the weights stay in one server",
    "otlp-traces-endpoint collect-detailed-traces": "use /metrics and the request log",
    "enable-log-outputs enable-log-deltas": "the log never holds users' text",
    "enable-sleep-mode sleep-mode-backend sleep-mode-offload-cudagraph sleep-preserve-parameter-names": (
        "stop the server to free its memory"
    ),
    "skip-tokenizer-init tokens-only enable-prompt-embeds enable-mm-embeds": "send token ids to /v1/completions",
    "return-tokens-as-token-ids": "set return_tokens_as_token_ids in each request",
    "enable-force-include-usage": "set stream_options.include_usage in each request",
    "exclude-tools-when-tool-choice-none": "leave the tools out of such a request",
    "trust-request-chat-template": "use --chat-template",
    "reasoning-effort-map": "an effort that the template lacks becomes the nearest that it has",
    "pooler-config override-pooler-config": "pooling follows the embedding model's files",
    "enable-return-routed-experts return-sampling-mask": "replies do not hold these",
}

# The flags that are accepted at any value and have no effect, with the reason.
NOT_NEEDED: dict[str, str] = {
    "enable-auto-tool-choice tool-call-parser tool-strict-level": "tool calls are found from the chat template",
    "reasoning-parser reasoning-config enable-reasoning anthropic-disabled-thinking-effort cohere-format "
    "cohere-is-reasoning-model": "thinking is found from the chat template",
    "chat-template-content-format": "the form of content that a template takes is found from it",
    "structured-outputs-config guided-decoding-backend guided-decoding-disable-additional-properties "
    "guided-decoding-disable-any-whitespace guided-decoding-disable-fallback": (
        "structured output is always on, through llguidance"
    ),
    "enable-chunked-prefill long-prefill-token-threshold long-prefill-token-threshold-adaptive "
    "max-long-partial-prefills max-num-partial-prefills prefill-hold-max-wait prefill-hold-ttft-weight "
    "prefill-schedule-interval enable-prefill-hold": (
        "prompts are always read in chunks, which are paced to keep streams flowing"
    ),
    "scheduling-policy async-scheduling async-scheduling-depth scheduler-delay-factor scheduler-reserve-full-isl "
    "num-scheduler-steps stream-interval max-num-scheduled-tokens max-num-active-seqs "
    "cache-aware-admission-threshold cache-aware-admission-window watermark performance-mode": (
        "the one scheduler always heeds priority"
    ),
    "block-size swap-space preemption-mode prefix-cache-retention-interval prefix-caching-hash-algo "
    "prefix-match-unit cp-kv-cache-interleave-size dcp-kv-cache-interleave-size disable-hybrid-kv-cache-manager "
    "enable-extensible-kv-cache kv-cache-dtype-skip-layers kv-cache-metrics kv-cache-metrics-sample "
    "kv-offloading-backend kv-offloading-size kv-sharing-fast-prefill calculate-kv-scales mamba-backend "
    "mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-cache-philox-rounds mamba-prefill-backend "
    "mamba-ssm-cache-dtype mamba-ssu-algorithm enable-mamba-cache-stochastic-rounding "
    "enable-mamba-shared-prefix-checkpoint replayssm-buffer-len use-replayssm swa-bounded-replay "
    "max-async-kv-loads-per-step max-num-inflight-kv-loads": "the cache lays itself out within --kv-cache-budget",
    "enforce-eager compilation-config optimization-level cudagraph-capture-sizes cudagraph-metrics "
    "max-cudagraph-capture-size cuda-graph-sizes max-seq-len-to-capture all2all-backend attention-backend "
    "dcp-comm-backend distributed-executor-backend gdn-prefill-backend kda-decode-backend kda-prefill-backend "
    "linear-backend mm-encoder-attn-backend moe-backend offload-backend sparse-indexer-topk-backend "
    "attention-config kernel-config ir-op-priority model-impl monokernel enable-flashinfer-autotune "
    "disable-cascade-attn enable-cumem-allocator use-fp64-gumbel use-v2-block-manager jit-monitor-mode "
    "jit-monitor-verbose numa-bind numa-bind-cpus numa-bind-nodes": "Octavo chooses its own kernels",
    "disable-custom-all-reduce enable-expert-parallel enable-eplb eplb-config eplb-log-balancedness "
    "eplb-step-interval eplb-window-size expert-placement-strategy all2all-timeout-seconds dcp-q-replicate "
    "dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s "
    "dp-sync-interval cpu-distributed-timeout-seconds distributed-timeout-seconds api-server-count enable-dbo "
    "dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule ubatch-size": _WHOLE_LAYERS,
    "limit-mm-per-prompt video-pruning-method video-pruning-rate": "images are the only medium that is read",
    "disable-chunked-mm-input disable-mm-preprocessor-cache enable-nccl-comm-suspend interleave-mm-strings "
    "mm-device-do-normalize mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-every-wrap "
    "mm-encoder-fp8-scale-save-margin mm-encoder-fp8-scale-save-path mm-encoder-only mm-encoder-tp-mode "
    "mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type mm-processor-device "
    "mm-processor-kwargs mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc "
    "mm-tensor-refs-config skip-mm-profiling trust-request-mm-kwargs media-io-kwargs": (
        "images are read as the model's processor says, within --max-image-tokens"
    ),
    "allowed-local-media-path": "the server never reads a caller's image from its own disk",
    "enable-lora enable-lora-bias enable-lora-embedding-modules enable-mixed-moe-lora-format "
    "enable-moe-shared-loras enable-tower-connector-lora fully-sharded-loras long-lora-scaling-factors "
    "max-cpu-loras max-expert-lora-rank max-lora-cls-labels max-lora-rank max-loras specialize-active-lora "
    "lora-dtype lora-extra-vocab-size lora-split-k-reduction lora-target-modules": (
        "every adapter of --lora-modules is always loaded, whatever its rank"
    ),
    "safetensors-load-strategy safetensors-prefetch-block-size safetensors-prefetch-num-threads "
    "max-parallel-loading-workers use-tqdm-on-load ignore-patterns model-loader-extra-config pt-load-map-location": (
        "Octavo has one way to load weights, and fetches only the files that it needs"
    ),
    "disable-access-log-for-endpoints disable-log-requests disable-log-stats enable-log-requests max-log-len "
    "uvicorn-log-level disable-uvicorn-access-log aggregate-engine-logging enable-logging-iteration-details "
    "logging-config log-config-file log-error-stack disable-fastapi-docs enable-offline-docs": (
        "each request gets one line in the log, without its text, and --log-level sets the rest"
    ),
    "enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint "
    "enable-prompt-token-ids enable-server-load-tracking enable-mfu-metrics enable-per-request-metrics "
    "per-request-spec-decode-metrics show-hidden-metrics-for-version": (
        "usage details, request ids and metrics are always on"
    ),
    "allow-credentials allowed-methods allowed-headers": "--allowed-origins is all that a page needs",
    "disable-frontend-multiprocessing renderer-num-workers": "the model always has a process of its own",
}

# These take no value, so a word after one is the MODEL. Each also exists with `no-` before it.
WITHOUT_VALUE = (
    "aggregate-engine-logging allow-credentials async-scheduling calculate-kv-scales cohere-is-reasoning-model "
    "cpu-moe cudagraph-metrics data-parallel-external-lb data-parallel-hybrid-lb data-parallel-multi-port-external-lb "
    "dcp-q-replicate disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs "
    "disable-frontend-multiprocessing disable-hybrid-kv-cache-manager disable-log-requests disable-log-stats "
    "disable-mm-preprocessor-cache disable-sliding-window disable-uvicorn-access-log enable-auto-tool-choice "
    "enable-chunked-prefill enable-cumem-allocator enable-dbo enable-eplb enable-expert-parallel "
    "enable-extensible-kv-cache enable-flashinfer-autotune enable-force-include-usage enable-log-deltas "
    "enable-log-outputs enable-log-requests enable-logging-iteration-details enable-lora enable-lora-bias "
    "enable-lora-embedding-modules enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint "
    "enable-mfu-metrics enable-mixed-moe-lora-format enable-mm-embeds enable-moe-shared-loras "
    "enable-nccl-comm-suspend enable-offline-docs enable-per-request-metrics enable-prefill-hold "
    "enable-prompt-embeds enable-prompt-token-ids enable-prompt-tokens-details enable-reasoning "
    "enable-request-id-headers enable-return-routed-experts enable-scale-out enable-server-load-tracking "
    "enable-sleep-mode enable-ssl-refresh enable-tokenizer-info-endpoint enable-tower-connector-lora "
    "enforce-eager eplb-log-balancedness exclude-tools-when-tool-choice-none fully-sharded-loras grpc "
    "guided-decoding-disable-additional-properties guided-decoding-disable-any-whitespace "
    "guided-decoding-disable-fallback headless interleave-mm-strings jit-monitor-verbose kv-cache-metrics "
    "kv-sharing-fast-prefill log-error-stack long-prefill-token-threshold-adaptive mm-device-do-normalize "
    "mm-encoder-fp8-scale-save-every-wrap mm-encoder-only monokernel numa-bind return-sampling-mask "
    "return-tokens-as-token-ids scheduler-reserve-full-isl skip-mm-profiling skip-tokenizer-init "
    "sleep-mode-offload-cudagraph specialize-active-lora swa-bounded-replay tokens-only "
    "trust-request-chat-template trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load "
    "use-v2-block-manager"
)
SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-q": "quantization",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
    "-cmoe": "cpu-moe",
    "-ncmoe": "n-cpu-moe",
}
# vLLM's names for Octavo's settings, and one of llama.cpp's.
RENAMED = {
    "n-cpu-moe": "cpu-experts",
    "limit-mm-per-prompt.image": "limit-mm-per-prompt",
    "kv-cache-memory-bytes": "kv-cache-budget",
    "device-memory-utilization": "gpu-memory-utilization",
    "max-num-queued-reqs": "max-waiting-requests",
    "sse-keep-alive-interval": "sse-keep-alive",
    "spec-model": "speculative",
    "speculative-model": "speculative",
    "spec-tokens": "speculative-tokens",
    "num-speculative-tokens": "speculative-tokens",
}
# Shell patterns for the values of --quantization that only say what a checkpoint already is.
CHECKPOINT_FORMATS = ("awq*", "gptq*", "marlin", "compressed-tensors", "gguf", "mxfp4", "modelopt*", "moe_wna16", "fp8")
