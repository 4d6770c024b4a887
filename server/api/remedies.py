"""What an operator can do about each warning that start-up may log."""

from typing import Any

_REMEDIES = {
    "kv_budget_exceeds_memory": "Lower --kv-cache-budget, or set it to auto.",
    "max_model_len_capped": "Raise --kv-cache-budget, use --kv-cache-dtype int8, or lower --max-model-len.",
    "setting_ignored": "Correct the setting, or remove it.",
    "setting_unknown": "Correct the variable's name, or remove it.",
    "env_line_ignored": "Write the line as NAME=value, or remove it.",
    "own_code_ignored": "If you trust the model's own code, add --trust-remote-code.",
    "adapter_ignored": "To serve the adapter too, name the folder with --lora-modules NAME=PATH.",
    "tower_ignored": "Remove the cause that the message names, if it names one. Text is served meanwhile.",
    "tool_format": "If tools matter, give --chat-template a template whose tool calls Octavo can read.",
    "no_api_key": "Set --api-key, or keep the server behind a proxy that checks callers.",
    "slower_path": "Remove the cause that the message names, if you can. The server works meanwhile.",
}


def explain(event: dict[str, Any]) -> dict[str, Any]:
    """A warning that has no remedy here ends with its own."""
    return {"event": event["event"], "message": event.get("message", ""), "remedy": _REMEDIES.get(event["event"])}
