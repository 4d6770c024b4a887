"""Reads a reranker as sentence-transformers' CrossEncoder does: a classifier, or a language model's yes and no."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from config.errors import StartupError
from engine.models.encoder_spec import Activate, Dense, EncoderSpec, HeadLayer, TokenScore
from engine.models.own_code import check_own_encoder_code
from server.inference.queue_limit import QueueLimit
from server.inference.reranker import Reranker
from server.startup.encoders.files import (
    MODEL,
    MODULES,
    TRANSFORMER,
    EncoderModel,
    read_activation,
    read_config,
    read_modules,
    read_options,
    shared_fields,
)
from server.startup.hub import ModelFiles
from server.startup.tokenizer_files import load_tokenizer
from server.text.pairs import PairFormat, find_pair_format
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("CrossEncoder",),
    "transformer_task": ("sequence-classification", "text-generation"),
    "do_lower_case": (),
}


@dataclass(frozen=True)
class RerankerModel(EncoderModel):
    pairs: PairFormat

    def reranker(self, names: list[str], link: WorkerLink, queue: QueueLimit) -> Reranker:
        return Reranker(names, self.spec, self.pairs, self.tokenizer, link, queue)


def read_reranker_model(files: ModelFiles, trust: bool, ignore: bool = False) -> RerankerModel:
    """Reads all but the weights. `trust` runs the model's own code, and `ignore` serves the model without it."""
    folder = files.folder
    check_own_encoder_code(folder, trust, ignore)
    files.fetch([MODULES, TRANSFORMER, MODEL])
    options, transformer = (read_options(folder / file, _SUPPORTED) for file in (MODEL, TRANSFORMER))
    modules = read_modules(folder) if (folder / MODULES).is_file() else [("Transformer", "")]
    kinds = [kind for kind, _ in modules]
    if kinds not in (["Transformer"], ["Transformer", "LogitScore"]) or modules[0][1]:
        raise StartupError(
            f"Its modules are {', '.join(kinds)}, but only a Transformer in the top folder, perhaps with a LogitScore "
            "after it, can be run."
        )
    files.fetch([f"{path}/config.json" for _, path in modules[1:]])
    files.check_weights()
    config, tokenizer = read_config(folder, trust), load_tokenizer(folder, trust)
    fields, architecture = shared_fields(files, config, transformer, trust), (config.architectures or ["none"])[0]
    head: list[HeadLayer]
    if architecture.endswith("ForCausalLM"):
        if fields["decoder"] is None:
            raise StartupError(
                f"It is a {architecture}, and a language model reranks only in the plain tuned families."
            )
        poolings, head = ["lasttoken"], [_token_score(folder, modules, tokenizer)]
    elif architecture.endswith("ForSequenceClassification"):
        poolings, head = _classifier(config, fields)
    else:
        raise StartupError(f"Its architecture is {architecture}, which neither classifies nor predicts tokens.")
    head.append(Activate(read_activation(_activation(options, config), "Its score's")))
    weight_bytes = sum(map(files.size, files.weight_files()))
    spec = EncoderSpec(role="reranker", weight_bytes=weight_bytes, poolings=tuple(poolings), head=tuple(head), **fields)
    prompt = (options.get("prompts") or {}).get(options.get("default_prompt_name")) or ""
    templated = "message" in transformer.get("modality_config", {"message": None})
    asks_yes_or_no = isinstance(head[0], TokenScore) and config.model_type == "qwen3"
    pairs = find_pair_format(tokenizer, prompt, templated, asks_yes_or_no)
    return RerankerModel(files, files.weight_files(), spec, tokenizer, pairs)


def _classifier(config: Any, fields: dict[str, Any]) -> tuple[list[str], list[HeadLayer]]:
    if config.num_labels != 1:
        raise StartupError(f"It has {config.num_labels} labels, and a reranker must give one score.")
    folder, hidden = fields["folder"], config.hidden_size
    if fields["bert"]:
        first, second = ("pooler.dense", "classifier")
        if config.model_type != "bert":
            first, second = "classifier.dense", "classifier.out_proj"
        return ["cls"], [
            Dense(folder, hidden, hidden, True, "Tanh", first),
            Dense(folder, hidden, 1, True, "Identity", second),
        ]
    if fields["decoder"]:
        return ["lasttoken"], [Dense(folder, hidden, 1, False, "Identity", "score")]
    return [], []


def _token_score(folder: Path, modules: list[tuple[str, str]], tokenizer: Tokenizer) -> TokenScore:
    if len(modules) > 1:
        options = read_options(folder / modules[1][1] / "config.json", {"module_input_name": ("causal_logits",)})
        return TokenScore(options["true_token_id"], options.get("false_token_id"))
    yes, no = map(tokenizer.backend.token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise StartupError("Its vocabulary lacks the tokens yes and no, by which a language model scores.")
    return TokenScore(yes, no)


def _activation(options: dict[str, Any], config: Any) -> str:
    """Where each version of sentence-transformers has kept it."""
    older = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
    oldest = getattr(config, "sbert_ce_default_activation_function", None)
    return str(options.get("activation_fn") or older or oldest or "torch.nn.Sigmoid")
