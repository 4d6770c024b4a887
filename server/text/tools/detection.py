"""Finds out what a chat template does with tools, by rendering a tool loop and reading the call back."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

from server.text.conversation import Conversation, Message, Tool, ToolCall
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.parser import TagSyntax
from server.text.parsing.tool_format import ToolFormat
from server.text.tools.arguments import read_literal
from server.text.tools.hermes import Hermes
from server.text.tools.lfm2 import Lfm2
from server.text.tools.llama3 import Llama3
from server.text.tools.mistral import MistralList, MistralNamed
from server.text.tools.qwen_xml import QwenXml

FORMATS = (Hermes(), QwenXml(), Lfm2(), MistralList(), MistralNamed(False), MistralNamed(True), Llama3())

_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "k"}}, "required": ["key"]}
_TOOL = Tool("probe_tool", "probe-description", _SCHEMA)
_CALLS = (
    ToolCall("probe0001", _TOOL.name, '{"key": "probe-1"}'),
    ToolCall("probe0002", _TOOL.name, '{"key": "probe-2"}'),
)
_QUESTION = Message("user", "probe-question")


@dataclass(frozen=True)
class ToolSupport:
    """The model's format, and what its template renders by itself. The rest is written into the messages."""

    format: ToolFormat | None  # None: only the model's response template can read it
    describes_tools: bool = False
    writes_calls: bool = False
    writes_several_calls: bool = False  # in one message
    writes_results: bool = False


BUILT_IN = ToolSupport(Hermes())


def detect(render: Callable[[Conversation], str], added_tokens: Container[str]) -> ToolSupport:
    """`render` gives no text where the template refuses. With no format, the template's own is unknown to us."""
    asking = render(Conversation([_QUESTION], tools=(_TOOL,)))
    if _TOOL.description not in asking:
        return BUILT_IN
    one, two = (render(_loop(_CALLS[:count])) for count in (1, 2))
    support = ToolSupport(None, True, "probe-1" in one, "probe-2" in two, "probe-result" in one)
    if support.writes_calls:
        return replace(support, format=next((each for each in FORMATS if _reads(each, one)), None))
    if Lfm2.opener in added_tokens or "<|tool_list_start|>" in asking:
        return replace(support, format=Lfm2())
    return replace(support, format=Hermes()) if Hermes.opener in asking and '"arguments"' in asking else support


def _loop(calls: tuple[ToolCall, ...]) -> Conversation:
    results = [Message("tool", "probe-result", _TOOL.name, tool_call_id=call.id) for call in calls]
    return Conversation([_QUESTION, Message("assistant", "", tool_calls=calls), *results], tools=(_TOOL,))


def _reads(format: ToolFormat, rendered: str) -> bool:
    before = rendered[: rendered.index("probe-1")].rpartition(_QUESTION.content)[2]
    # Without an opener, a call has to follow the blank line that ends Llama's header.
    start = before.rfind(format.opener or "<|end_header_id|>\n\n{")
    if start < 0:
        return False
    turn = rendered[rendered.index("probe-1") - len(before) + start :]
    builder = DeltaBuilder(0)
    parser = TagSyntax(None, format, {_TOOL.name: _TOOL}).parser(builder)
    parser.push(turn if format.opener else turn[turn.index("{") :])
    found = [(call.name, read_literal(call.arguments)) for call in builder.drain()[0].calls]
    return found[:1] == [(_TOOL.name, {"key": "probe-1"})]
