"""An embedding model: transformers' own encoder on our packed matrices, then its pooling and its head."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import structlog
import torch
from transformers import AutoConfig, AutoModel
from transformers.utils import logging

from config.errors import StartupError, first_line
from engine.kernels.interface import Backend
from engine.models.checkpoints.safetensors import Safetensors
from engine.models.checkpoints.schemes.reading import read_scheme
from engine.models.encoder_spec import Dense, EncoderSpec, Normalize
from engine.models.generic.packing import pack


def _weighted_mean(rows: torch.Tensor, first: int) -> torch.Tensor:
    weights = torch.arange(first + 1.0, first + len(rows) + 1, device=rows.device)
    return weights @ rows / weights.sum()


# Each takes the rows of an input's pooled tokens, and the position of the first of them.
_POOLINGS: dict[str, Callable[[torch.Tensor, int], torch.Tensor]] = {
    "cls": lambda rows, _: rows[0],
    "max": lambda rows, _: rows.amax(0),
    "mean": lambda rows, _: rows.mean(0),
    "mean_sqrt_len_tokens": lambda rows, _: rows.sum(0) / len(rows) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda rows, _: rows[-1],
}


class Encoder:
    def __init__(self, spec: EncoderSpec, backend: Backend) -> None:
        self._poolings = [_POOLINGS[name] for name in spec.poolings]
        self._device = backend.torch_device
        self.progress = 0  # grows layer by layer
        try:
            self._model = _load(Path(spec.folder), spec.trusted, backend)
            self._head = [_load_layer(layer, backend) for layer in spec.head]
            self._padding = getattr(self._model.config, "pad_token_id", None) or 0
            trial = self._vectors([([1, 2, 3], 0), ([1], 0)])
        except torch.OutOfMemoryError:
            raise  # no fault of the model's, and the CPU may still do
        except Exception as error:
            raise StartupError(f"Cannot run the embedding model in {spec.folder}: {first_line(error)}") from error
        for module in self._model.modules():
            module.register_forward_hook(self._count)
        if not trial.isfinite().all():
            raise StartupError(f"Cannot run the embedding model in {spec.folder}: its vectors are not finite numbers.")
        structlog.get_logger().info(
            "embedding_model_loaded",
            message=f"Loaded an embedding model of {spec.dimensions} dimensions, for up to {spec.max_tokens} tokens.",
            dimensions=spec.dimensions,
            max_tokens=spec.max_tokens,
            pooling=spec.poolings,
        )

    def encode(self, inputs: list[tuple[list[int], int]]) -> list[bytes]:
        """Each input comes with the number of its leading tokens that pooling leaves out."""
        return [vector.tobytes() for vector in self._vectors(inputs).cpu().numpy()]

    def _count(self, *_: object) -> None:
        self.progress += 1

    def _vectors(self, inputs: list[tuple[list[int], int]]) -> torch.Tensor:
        lengths = torch.tensor([len(tokens) for tokens, _ in inputs])
        width = int(lengths.max())
        ids = torch.tensor([tokens + [self._padding] * (width - len(tokens)) for tokens, _ in inputs])
        mask = (torch.arange(width) < lengths[:, None]).long()
        hidden = self._model(input_ids=ids.to(self._device), attention_mask=mask.to(self._device)).last_hidden_state
        vectors = torch.stack(
            [
                torch.cat([pool(rows[first : len(tokens)], first) for pool in self._poolings])
                for rows, (tokens, first) in zip(hidden, inputs, strict=True)
            ]
        )
        for layer in self._head:
            vectors = layer(vectors)
        return vectors


def _load(folder: Path, trust: bool, backend: Backend) -> Any:
    if read_scheme(folder):
        raise StartupError("its weights are quantized, and an embedding model's have to be floats.")
    # What matters in its report is checked below.
    logging.set_verbosity_error()  # type: ignore[no-untyped-call]
    logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    config.dtype = None  # so that the weights stay as they are stored, which is what the plan counts
    config.use_cache = False
    model, report = AutoModel.from_pretrained(
        folder, config=config, dtype="auto", use_safetensors=True, trust_remote_code=trust, output_loading_info=True
    )
    # transformers fills them with random numbers. BERT's own pooler plays no part in an embedding.
    if missing := [name for name in report["missing_keys"] if not name.startswith("pooler.")]:
        raise StartupError(f"its checkpoint has no tensor named {min(missing)}.")
    pack(model.eval().requires_grad_(False), model.dtype, backend)
    return model


def _load_layer(layer: Dense | Normalize, backend: Backend) -> Callable[[torch.Tensor], torch.Tensor]:
    if isinstance(layer, Normalize):
        return partial(torch.nn.functional.normalize, dim=1)
    checkpoint = Safetensors(Path(layer.folder))
    weight = checkpoint.matrix("linear.weight", layer.outputs, layer.inputs)
    linear = backend.linear(weight, checkpoint.floats("linear.bias", layer.outputs).float() if layer.bias else None)
    activation: Callable[[torch.Tensor], torch.Tensor] = getattr(torch.nn, layer.activation)()
    return lambda vectors: activation(linear(vectors))
