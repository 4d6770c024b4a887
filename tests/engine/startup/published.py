"""The configs of published models, and made-up machines to place them on."""

import json
import tempfile
from functools import cache
from pathlib import Path

from structlog.testing import capture_logs

from config.machine import FreeMemory
from config.settings import Settings
from engine.kernels.gpu import Gpu, NoGpu
from engine.messages import Machine
from engine.models.reading import read_spec
from engine.startup.device_choice import choose_plan

GIB = 2**30
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True}
CONFIGS = {
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "quantization_config": AWQ,
    },
    "Llama-3.3-70B": {
        "model_type": "llama",
        "num_hidden_layers": 80,
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "intermediate_size": 28672,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "quantization_config": AWQ,
    },
    "Gemma-3-27B": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 62,
        "hidden_size": 5376,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "head_dim": 128,
        "intermediate_size": 21504,
        "sliding_window": 1024,
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
    },
    "Qwen3.5-9B": {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "intermediate_size": 12288,
        "vocab_size": 248320,
        "max_position_embeddings": 262144,
    },
}


def write_config(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"dtype": "float16"} | CONFIGS[name] | changes))
    return folder


@cache
def published(name, **changes):
    with tempfile.TemporaryDirectory() as folder:
        return read_spec(write_config(Path(folder), name, **changes))


def cards(*gibibytes):
    """Cards of these sizes, of each of which the driver has taken half a GiB."""
    return tuple(
        Gpu(f"{size} GiB card", 80, int((size - 0.5) * GIB), total_bytes=int(size * GIB), index=index)
        for index, size in enumerate(gibibytes)
    )


def placed(spec, gpus=(), host=64 * GIB, threads=8, nodes=(), loaded=None, draft=None, given=None, **settings):
    """The plan that is chosen on such a machine, and what the choice has logged. `given` are whole settings."""
    machine = Machine(FreeMemory(host), threads, nodes=nodes, placement=loaded)
    with capture_logs() as log:
        plan = choose_plan(
            given or Settings(**settings), gpus or NoGpu("none", present=False), machine, spec, draft, ()
        )
    return plan, [each["message"] for each in log]


def outline(plan):
    """Each stage's device and its number of layers, and then that of the layers whose experts are on the CPU."""
    stages = plan.placement.stages
    runs = [(plan.device_of(place).name, len(stage.layers)) for place, stage in enumerate(stages)]
    return runs, sum(len(stage.cpu_experts) for stage in stages)
