"""What an operator can do about each warning that start-up may log."""

from typing import Any

_MORE_MEMORY = "Give the server more memory, or on the CPU make the model smaller with --quantization int8."
_REMEDIES = {
    "kv_budget_zero_blocks": "Raise --kv-cache-budget to at least the minimum, or set it to auto.",
    "kv_budget_zero_blocks/auto": _MORE_MEMORY,
    "kv_budget_exceeds_memory": "Lower --kv-cache-budget, or set it to auto.",
    "max_model_len_capped": "Raise --kv-cache-budget, use --kv-cache-dtype int8, or lower --max-model-len.",
    "setting_ignored": "Correct the setting, or remove it.",
    "setting_unknown": "Correct the variable's name, or remove it.",
    "env_line_ignored": "Write the line as NAME=value, or remove it.",
    "own_code_ignored": "If you trust the model's own code, add --trust-remote-code.",
    "tool_format": "If tools matter, give --chat-template a template whose tool calls Octavo can read.",
    "no_api_key": "Set --api-key, or keep the server behind a proxy that checks callers.",
    "slower_path": "Remove the cause that the message names, if you can. The server works meanwhile.",
}


def explain(event: dict[str, Any]) -> dict[str, Any]:
    name = event["event"]
    remedy = _REMEDIES.get(f"{name}/{event.get('directive')}") or _REMEDIES.get(name)
    return {"event": name, "message": event.get("message", ""), "remedy": remedy}
