"""Fits a conversation's tools, calls and results to a template, writing into the messages what it would leave out."""

from dataclasses import replace
from typing import Any

import msgspec

from server.text.conversation import Conversation, Message, Tool, ToolCall
from server.text.parsing.tool_format import WritableFormat
from server.text.tools.arguments import dump
from server.text.tools.detection import ToolSupport

_INSTRUCTIONS = """You can use these tools:
<tools>
{tools}
</tools>

To use a tool, write its name and arguments as JSON in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter": "its value"}}}}
</tool_call>
The result will come back in <tool_response> tags. If you need no tool, just answer."""
_AFTER_RESULTS = "Use this to answer my question."  # without it, small models make the same call again

_DEEPEST_ARGUMENTS = 100


def describe(tool: Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | (tool.parameters or {})
    return {
        "type": "function",
        "function": {"name": tool.name, "description": tool.description, "parameters": parameters},
    }


def arguments_of(call: ToolCall) -> dict[str, Any]:
    """Templates need an object. Text that is not one, as from a call that was cut off, is kept inside one."""
    try:
        value = msgspec.json.decode(call.arguments.strip() or "{}")
    except (ValueError, RecursionError):
        value = None
    level = [value]
    for _ in range(_DEEPEST_ARGUMENTS):
        nested = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        if not (level := [item for items in nested for item in items]):
            break
    return value if isinstance(value, dict) and not level else {"arguments": call.arguments}


def fit_tools(conversation: Conversation, support: ToolSupport) -> Conversation:
    """Takes text that has been escaped, since the tags that it adds are the template's."""
    messages = conversation.messages
    if support.writes_calls and not support.writes_several_calls:
        messages = _one_call_a_turn(messages)
    names: dict[str, str] = {}
    fitted: list[Message] = []
    follows_result = False
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        is_result = message.role == "tool" and not support.writes_results
        if is_result:
            message = Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        elif message.role == "tool":
            name = message.name or names.get(message.tool_call_id, "")
            message = replace(message, name=name, tool_call_id=_id(message.tool_call_id, support))
        elif message.tool_calls:
            message = _with_calls(message, support)
        if (is_result or follows_result) and fitted and fitted[-1].role == message.role == "user":
            # Many templates insist that turns alternate.
            message = replace(message, content=f"{fitted.pop().content}\n{message.content}")
        fitted.append(message)
        follows_result = is_result
    if follows_result:
        fitted[-1] = replace(fitted[-1], content=f"{fitted[-1].content}\n{_AFTER_RESULTS}")
    if support.describes_tools:
        return replace(conversation, messages=fitted)
    if not conversation.tools or conversation.tool_choice.mode == "none":
        return replace(conversation, messages=fitted, tools=())
    instructions = _INSTRUCTIONS.format(
        tools="\n".join(dump(describe(tool)["function"]) for tool in conversation.tools)
    )
    if fitted[0].role == "system":
        instructions = f"{fitted.pop(0).content}\n\n{instructions}"
    return replace(conversation, messages=[Message("system", instructions), *fitted], tools=())


def _id(call_id: str, support: ToolSupport) -> str:
    return support.format.history_id(call_id) if support.format else call_id


def _with_calls(message: Message, support: ToolSupport) -> Message:
    if support.writes_calls or not isinstance(support.format, WritableFormat):
        return replace(
            message, tool_calls=tuple(replace(call, id=_id(call.id, support)) for call in message.tool_calls)
        )
    written = support.format.write([(call.name, arguments_of(call)) for call in message.tool_calls])
    return replace(message, content="\n".join(filter(None, [message.content, written])), tool_calls=())


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Each later call of a message gets a turn of its own, just before its result."""
    turns: list[Message] = []
    waiting: list[ToolCall] = []
    for message in messages:
        due = [call for call in waiting if message.role != "tool" or call.id == message.tool_call_id]
        turns += [Message("assistant", "", tool_calls=(call,)) for call in due]
        waiting = [call for call in waiting if call.id != message.tool_call_id] if message.role == "tool" else []
        waiting += message.tool_calls[1:]
        turns.append(replace(message, tool_calls=message.tool_calls[:1]))
    return turns + [Message("assistant", "", tool_calls=(call,)) for call in waiting]
