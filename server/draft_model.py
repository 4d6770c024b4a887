"""Finds the draft model that the speculative setting names, and checks that it speaks the target's vocabulary."""

from config.errors import StartupError
from config.settings import Settings
from engine.messages import DraftModel
from engine.models.families import read_spec
from server.hub import fetch_model
from server.tokenizer import Tokenizer, load_tokenizer


def fetch_draft_model(settings: Settings, target: Tokenizer | None) -> DraftModel | None:
    """Without the target's tokenizer this only reads the config, which is all that a plan needs."""
    if settings.speculative in ("ngram", "off"):
        return None
    trust = settings.trust_remote_code
    try:
        folder = fetch_model(settings.speculative, weights=target is not None, code=trust)
        draft = DraftModel(read_spec(folder, trust), str(folder))
        if target is not None and load_tokenizer(folder, trust).backend.get_vocab() != target.backend.get_vocab():
            raise StartupError(f"Its vocabulary is not that of {settings.model}.")
    except StartupError as error:
        raise StartupError(
            f"speculative is {settings.speculative!r}, which is not ngram, off or a usable draft model. {error}"
        ) from error
    return draft
