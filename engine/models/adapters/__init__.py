"""LoRA adapters in PEFT's format, which run beside the base model in one batch."""
