"""Gemma 2."""

from engine.models.families import gemma3
from engine.models.model_config import Family, ModelConfig
from engine.models.spec import ModelSpec


def describe(model: ModelConfig) -> ModelSpec:
    return gemma3.describe(model, head_norms=False, softcap=model.text.attn_logit_softcapping or None)


class Gemma2Gguf(gemma3.GemmaGguf):
    """Translates the gemma2 architecture. The first files named neither the window nor the caps."""

    layers_of_27b = 46

    @property
    def layer_type(self) -> str:
        return self.patterned_type(period=2)

    @property
    def sliding_window(self) -> int:
        return self.stated_window or 4096

    @property
    def attn_logit_softcapping(self) -> float | None:
        return self.file.number_if_set("attn_logit_softcapping", 50.0)

    @property
    def final_logit_softcapping(self) -> float | None:
        return self.file.number_if_set("final_logit_softcapping", 30.0)


FAMILY = Family(("gemma2",), describe, gguf={"gemma2": Gemma2Gguf})
