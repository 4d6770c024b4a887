"""vLLM's flags that are not settings here: why Octavo does not need one, or what to use where it cannot honour it.

Names are shell patterns, without their dashes. The first match counts, and the refusals come first.
"""

_ONE_DEVICE = "a model runs on one device"
_SPREAD = "run replicas with `octavo ray`, and shrink a model that does not fit with --quantization"
_FILES_TELL = "a model's files tell what it is for"
_KINDS = "serve a model that generates, or one that sentence-transformers loads to embed or to rerank"

# Each is not needed at these values, and is refused with this advice at any other.
NEUTRAL: dict[str, tuple[tuple[str, ...], str, str]] = {
    "*-parallel-size": (("1",), _ONE_DEVICE, _SPREAD),
    "nnodes": (("1",), _ONE_DEVICE, _SPREAD),
    "cpu-offload-gb": (("0", "0.0"), "nothing is offloaded", "use --device cpu, or --quantization"),
    "response-role": (("assistant",), "that is the default", "replies always have the role assistant"),
    "logprobs-mode": (("raw_logprobs",), "that is the default", "logprobs are always the model's own"),
    "load-format": (("auto", "safetensors", "gguf"), "the files tell their format", "use safetensors or a GGUF"),
    "config-format": (("auto", "hf"), "that is the default", "use a model with a config.json, or a GGUF"),
    "tokenizer-mode": (("auto", "hf"), "that is the default", "use --tokenizer to name one that transformers reads"),
    "runner": (("auto", "generate", "pooling"), _FILES_TELL, _KINDS),
    "task": (("auto", "generate", "embed", "embedding", "score"), _FILES_TELL, _KINDS),
    "convert": (("auto", "none"), "that is the default", _KINDS),
    "max-logprobs": (tuple(map(str, range(21))), "up to 20 are always allowed", "a request may ask for 20 at most"),
}

REFUSED: dict[str, str] = {
    "ssl-* enable-ssl-refresh root-path uds middleware grpc*": "put a reverse proxy in front of --host and --port",
    "default-mm-loras": "name the adapter with --lora-modules, and ask for it by that name",
    "hf-token": "set the variable HF_TOKEN",
    "hf-overrides hf-config-path rope-* model-class-overrides disable-sliding-window": (
        "edit config.json in a local copy of the model"
    ),
    "num-gpu-blocks-override": "use --kv-cache-budget",
    "device-ids": "set the variable CUDA_VISIBLE_DEVICES",
    "code-revision": "use --revision",
    "data-parallel-* master-* node-rank headless": _SPREAD,
    "logits-processor* masked-token-ids watermark-config": "use logit_bias or bad_words in each request",
    "*-plugin worker-cls worker-extension-cls scheduler-cls tool-server": "Octavo loads no plug-ins",
    "kv-transfer-config kv-events-config ec-* weight-transfer-config enable-scale-out": (
        "the cache and the weights stay in one server"
    ),
    "otlp-traces-endpoint collect-detailed-traces": "use /metrics and the request log",
    "enable-log-outputs enable-log-deltas": "the log never holds users' text",
    "enable-sleep-mode sleep-*": "stop the server to free its memory",
    "skip-tokenizer-init tokens-only enable-prompt-embeds enable-mm-embeds": "send token ids to /v1/completions",
    "return-tokens-as-token-ids": "set return_tokens_as_token_ids in each request",
    "enable-force-include-usage": "set stream_options.include_usage in each request",
    "exclude-tools-when-tool-choice-none": "leave the tools out of such a request",
    "trust-request-chat-template": "use --chat-template",
    "reasoning-effort-map": "an effort that the template lacks becomes the nearest that it has",
    "pooler-config override-pooler-config": "pooling follows the embedding model's files",
    "enable-return-routed-experts return-sampling-mask": "replies do not hold these",
}

NOT_NEEDED: dict[str, str] = {
    "enable-auto-tool-choice tool-call-parser tool-strict-level": "tool calls are found from the chat template",
    "reasoning-parser reasoning-config enable-reasoning anthropic-disabled-thinking-effort cohere-*": (
        "thinking is found from the chat template"
    ),
    "chat-template-content-format": "the form of content that a template takes is found from it",
    "structured-outputs-config guided-decoding-*": "structured output is always on, through llguidance",
    "enable-chunked-prefill long-prefill-* max-*-partial-prefills prefill-* enable-prefill-hold": (
        "prompts are always read in chunks, which are paced to keep streams flowing"
    ),
    "scheduling-policy async-scheduling* scheduler-* num-scheduler-steps stream-interval max-num-scheduled-tokens "
    "max-num-active-seqs cache-aware-* watermark performance-mode": "the one scheduler always heeds priority",
    "block-size swap-space preemption-mode prefix-* *kv-cache* kv-* calculate-kv-scales mamba-* enable-mamba-* "
    "replayssm-* use-replayssm swa-* max-*-kv-loads*": "the cache lays itself out within --kv-cache-budget",
    "enforce-eager compilation-config optimization-level *cudagraph* cuda-graph-* max-seq-len-to-capture *-backend "
    "attention-config kernel-config ir-op-priority model-impl monokernel *flashinfer* disable-cascade-attn "
    "enable-cumem-allocator use-fp64-gumbel use-v2-block-manager jit-* numa-*": "Octavo chooses its own kernels",
    "disable-custom-all-reduce enable-expert-parallel enable-eplb eplb-* expert-placement-* all2all-* dcp-* dp-* "
    "*distributed-* api-server-count enable-dbo dbo-* ubatch-size": _ONE_DEVICE,
    "limit-mm-per-prompt video-*": "images are the only medium that is read",
    "*mm-* media-io-kwargs": "images are read as the model's processor says, within --max-image-tokens",
    "allowed-local-media-path": "the server never reads a caller's image from its own disk",
    "enable-lora *-lora* lora-*": "every adapter of --lora-modules is always loaded, whatever its rank",
    "safetensors-* max-parallel-loading-workers use-tqdm-on-load ignore-patterns model-loader-extra-config "
    "pt-load-map-location": "Octavo has one way to load weights, and fetches only the files that it needs",
    "*-log-* *-log *-logging* logging-config log-* disable-fastapi-docs enable-offline-docs": (
        "each request gets one line in the log, without its text, and --log-level sets the rest"
    ),
    "enable-prompt-tokens-details enable-request-id-headers enable-tokenizer-info-endpoint enable-prompt-token-ids "
    "enable-server-load-tracking *-metrics*": "usage details, request ids and metrics are always on",
    "allow-credentials allowed-methods allowed-headers": "--allowed-origins is all that a page needs",
    "disable-frontend-multiprocessing renderer-num-workers": "the model always has a process of its own",
}

# These take no value, so a word after one is the MODEL.
WITHOUT_VALUE = (
    "enable-* disable-* no-* use-* enforce-eager async-scheduling allow-credentials monokernel "
    "calculate-kv-scales skip-mm-profiling fully-sharded-loras numa-bind log-error-stack kv-sharing-* *-metrics"
)
SHORT = {
    "-tp": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-q": "quantization",
    "-cc": "compilation-config",
    "-sc": "speculative-config",
}
RENAMED = {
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
# Values of --quantization that only say what a checkpoint already is.
CHECKPOINT_FORMATS = "awq* gptq* marlin compressed-tensors gguf mxfp4 modelopt* moe_wna16 fp8"
