"""`python -m tests.e2e.hybrid_model FOLDER` writes a random Qwen3.5 as a GGUF with its MTP head, and an adapter."""

import sys
from pathlib import Path

from tests.engine.adapters import save_adapter
from tests.engine.draft_heads import QwenOracle
from tests.engine.families import FULL
from tests.engine.gguf_files import source_model, write_gguf


def write_hybrid_model(folder):
    layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + [FULL]}
    model = source_model(folder / "source", "qwen3_5", max_position_embeddings=2048, **layers)
    [path] = write_gguf(folder / "hybrid.gguf", *QwenOracle(folder / "source", model=model).as_gguf(), "Q8_0")
    save_adapter(model, folder / "adapter")
    return str(path), str(folder / "adapter")


if __name__ == "__main__":
    print(*write_hybrid_model(Path(sys.argv[1])))
