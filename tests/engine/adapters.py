"""LoRA adapters that peft itself has written."""

import copy

import torch
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model

from engine.models.adapters.reading import read_adapter

_UNSUPPORTED = ("lm_head", "kv_b_proj", "router", "router.proj", "router.layer", ".gate", "shared_expert_gate")


def supported_modules(model):
    modules = model.named_modules()
    return [name for name, module in modules if type(module) is torch.nn.Linear and not name.endswith(_UNSUPPORTED)]


def save_adapter(base, folder, seed=1, **config):
    """Returns peft's model, in which every value of the adapter matters."""
    torch.manual_seed(seed)
    model = copy.deepcopy(base)
    model.config.model_type = "any"  # or peft keeps off Mamba's matrices, and turns others into experts
    config = {"r": 5, "lora_alpha": 7, "target_modules": supported_modules(base)} | config
    model = get_peft_model(model, LoraConfig(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(std=0.15)
    model.save_pretrained(folder)
    return model.eval()


def with_adapters(*folders):
    def fit(spec, _=None):
        return replace(spec, adapters=tuple(read_adapter(f.name, f, spec) for f in folders))

    return fit
