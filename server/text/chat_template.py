"""Turns a conversation into a prompt with the model's Jinja template."""

import inspect
from collections.abc import Collection
from dataclasses import replace
from importlib import resources
from itertools import chain
from typing import Any

import jinja2
import structlog

from config.errors import StartupError
from server.errors import ApiError
from server.text.alternation import alternating
from server.text.control_tokens import ControlTokens
from server.text.conversation import Conversation, Message, Tool, ToolCall
from server.text.formats.arguments import dump
from server.text.formats.conventions import name_of
from server.text.image_marks import MARK, as_parts, mark
from server.text.parsing.response_template import ResponseTemplate
from server.text.probing.reply_layout import derive_layout
from server.text.probing.thinking_options import find_thinking_options
from server.text.probing.tool_support import BUILT_IN, ToolSupport, find_tool_support
from server.text.probing.turns import Turns
from server.text.tokenizer import Tokenizer
from server.text.tools.history import RESULT_TAGS, arguments_of, describe, fit_tools


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        tool_source: str | None = None,
        end_ids: Collection[int] = (),
        placeholder: str = "",
    ) -> None:
        """`tool_source` is the second template that some models have, for tools. `end_ids` end a reply.

        `placeholder` is what the model's own template writes for an image.
        """
        self.source = source
        self._tool_source = tool_source
        self._tokenizer = tokenizer
        self._reserved = {"messages", *inspect.signature(tokenizer.pretrained.apply_chat_template).parameters}
        user, assistant, system = Message("user", "u"), Message("assistant", "a"), Message("system", "probe-4e1f")
        self._placeholder, self._needs_parts = "", False
        self._find_content_form(placeholder)
        self._takes_first_system = system.content in self._probe(Conversation([system, user]))
        self._takes_system_in_reply = system.content in self._probe(Conversation([system, user, assistant], False))
        self._takes_later_system = system.content in self._probe(Conversation([user, assistant, system, user]))

        added = " ".join(token.content for token in tokenizer.added.values())
        ends = [tokenizer.added[token].content for token in (*end_ids, tokenizer.eos_id) if token in tokenizer.added]
        turns = Turns(self._probe, ends)
        given = getattr(tokenizer.pretrained, "response_template", None)
        response = ResponseTemplate(given) if given else None
        self.layout = derive_layout(turns, source, response.thinking if response else None, added)
        self._own_tools = own = find_tool_support(turns, self.layout, tool_source or source, added)
        # It gives a call only once that is whole, so it reads only what our own parser cannot.
        self.response_template = None if own.format and own is not BUILT_IN else response
        self._thinking_options = find_thinking_options(self._probe, self.layout)
        format = self.tool_support(constrained=True).format
        # A template may put its tags together from parts, so they are also looked for in what it renders.
        tags = f"{turns.loop({})} {self.layout.markers} {format and format.markers} {' '.join(RESULT_TAGS)}"
        self._control = ControlTokens(tokenizer, f"{source} {tool_source} {tags}")

    def tool_support(self, constrained: bool) -> ToolSupport:
        """A format of which we know no grammar serves only where none is needed, and a response template reads it."""
        readable = self.response_template and self.response_template.reads_calls and not constrained
        return self._own_tools if self._own_tools.format or readable else BUILT_IN

    def log(self) -> None:
        own, log = self._own_tools, structlog.get_logger()
        if own.format and own is not BUILT_IN:
            name = name_of(own.format)
            shown = repr(own.format.write([("f", {"x": 1})]).strip()) if name == "template" else name
            message = f"Tool calls use the model's own format, {shown}."
        elif own is BUILT_IN:
            name, message = "built-in", "The chat template knows nothing of tools, so they use the built-in convention."
        elif self.tool_support(constrained=False) is own:
            name = "response-template"
            message = (
                "The model's response template reads tool calls. Under a grammar they use the built-in convention."
            )
        else:
            message = (
                "Octavo cannot read the tool calls of this chat template, so tools use the built-in convention, "
                "which the model may follow less well than its own."
            )
            log.warning("tool_format", message=message, format="built-in")
            return
        log.info("tool_format", message=message, format=name)

    def render(self, conversation: Conversation, support: ToolSupport | None = None) -> str:
        """The prompt, with callers' text escaped: it is fit only for `encode`."""
        if taken := self._reserved & conversation.template_kwargs.keys():
            message = f"'chat_template_kwargs' cannot set {min(taken)!r}, which is not one of the template's options."
            raise ApiError(400, message, "chat_template_kwargs")
        support = support or self.tool_support(constrained=False)
        fitted = fit_tools(self._escaped(conversation), support)
        messages = self._place_system(fitted.messages)
        try:
            return self._apply(replace(fitted, messages=messages), support.arguments_as_text)
        except Exception as error:  # a template is a program, and refuses by raising anything at all
            turns = alternating(messages)
            with_thinking = [replace(each, blank_reasoning=each.role == "assistant") for each in turns]
            for form in (turns, with_thinking):
                if form != messages and (
                    text := self._probe(replace(fitted, messages=form), support.arguments_as_text)
                ):
                    return text
            raise ApiError(400, f"The model's chat template refused these messages: {error}", "messages") from error

    def refuses_tools(self, conversation: Conversation) -> bool:
        """Many templates take only some schemas, such as those with a description for each property."""
        return not self._probe(Conversation([Message("user", "u")], tools=conversation.tools))

    def encode(self, rendered: str) -> list[int]:
        ids, start = self._control.encode(rendered), self._tokenizer.chat_start
        # llama.cpp adds BOS itself, so the makers of GGUFs often take it out of the template.
        return ids if start is None or ids[:1] == [start] else [start, *ids]

    def _find_content_form(self, placeholder: str) -> None:
        """A template that cannot write an image gets its mark as text."""
        text = "probe-4e1f"
        if text not in self._probe(plain := Conversation([Message("user", text)])):
            self._needs_parts = True
            self._needs_parts = text in self._probe(plain)
        self._placeholder = placeholder
        if mark(0) not in self._probe(Conversation([Message("user", mark(0))])):
            self._placeholder = ""

    def _escaped(self, conversation: Conversation) -> Conversation:
        escape, within = self._control.escape, self._control.escape_within
        messages = [
            Message(
                each.role,
                escape(each.content, from_model=each.role == "assistant"),
                escape(each.name),
                escape(each.reasoning),
                # Arguments are decoded first, since JSON has more than one way to spell a character.
                tuple(ToolCall(escape(c.id), escape(c.name), dump(within(arguments_of(c)))) for c in each.tool_calls),
                escape(each.tool_call_id),
                each.blank_reasoning,
            )
            for each in conversation.messages
        ]
        tools = (Tool(escape(t.name), escape(t.description), within(t.parameters)) for t in conversation.tools)
        kwargs = self._thinking_options.variables(conversation)
        return replace(conversation, messages=messages, tools=tuple(tools), template_kwargs=within(kwargs))

    def _apply(self, conversation: Conversation, arguments_as_text: bool) -> str:
        tools = [describe(tool) for tool in conversation.tools]
        source = self._tool_source if tools or any(each.tool_calls for each in conversation.messages) else None
        messages, marks = [_for_template(message, arguments_as_text) for message in conversation.messages], []
        for message in messages:
            content = message["content"]
            if self._placeholder and message["role"] == "user" and MARK.search(content):
                message["content"] = as_parts(content)
                marks += [found[0] for found in MARK.finditer(content)]
            elif self._needs_parts:
                message["content"] = [{"type": "text", "text": content}]
        rendered: str = self._tokenizer.pretrained.apply_chat_template(
            messages,
            tools=tools if tools or source else None,
            chat_template=source or self.source,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
            **conversation.template_kwargs,
        )
        if marks and len(pieces := rendered.split(self._placeholder)) == len(marks) + 1:
            return "".join(chain.from_iterable(zip(pieces, [*marks, ""], strict=True)))
        return rendered

    def _probe(self, conversation: Conversation, arguments_as_text: bool = False) -> str:
        try:
            return self._apply(conversation, arguments_as_text)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Supply a working one with --chat-template."
            ) from error
        except Exception:
            return ""

    def _place_system(self, messages: list[Message]) -> list[Message]:
        """Where the template would refuse or drop a system message, its text joins the neighbouring turn."""
        turns: list[tuple[str, list[Message]]] = []
        moved = False
        # Some templates put the system text in the last message, and only if that is a user's.
        takes_first = self._takes_first_system and (self._takes_system_in_reply or messages[-1].role == "user")
        for message in messages:
            role, follows_moved = message.role, moved
            leading = not turns or (len(turns) == 1 and turns[0][0] == "system")
            moved = role == "system" and not (self._takes_later_system if turns else takes_first)
            if moved and not (leading and takes_first):
                role = "user"
            if (moved or follows_moved) and turns and turns[-1][0] == role:
                turns[-1][1].append(message)
            else:
                turns.append((role, [message]))
        return [
            replace(parts[0], role=role, content="\n\n".join(part.content for part in parts)) for role, parts in turns
        ]


def _for_template(message: Message, arguments_as_text: bool) -> dict[str, Any]:
    """Templates ask whether a field is there, so an empty one is left out unless the caller gave it."""
    calls = []
    for call in message.tool_calls:
        function = {"name": call.name, "arguments": call.arguments if arguments_as_text else arguments_of(call)}
        calls.append({"id": call.id, "type": "function", "function": function})
    optional = {
        "name": message.name,
        **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), message.reasoning),
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
    }
    given = {"role": message.role, "content": message.content}
    blank = {"reasoning_content": ""} if message.blank_reasoning else {}
    return given | blank | {key: each for key, each in optional.items() if each}


def load_chat_template(
    tokenizer: Tokenizer, override: str | None, end_ids: Collection[int] = (), family: str = "", placeholder: str = ""
) -> ChatTemplate | None:
    given = override or tokenizer.pretrained.chat_template or _supplied_template(family)
    sources: dict[str, Any] = given if isinstance(given, dict) else {"default": given}
    if not sources.get("default"):
        return None
    template = ChatTemplate(tokenizer, sources["default"], sources.get("tool_use"), end_ids, placeholder)
    template.log()
    return template


def _supplied_template(family: str) -> str | None:
    """Ours, for a family that is published without one."""
    files = resources.files("server.text").joinpath("templates").iterdir()
    return next((file.read_text("utf-8") for file in files if file.name == f"{family}.jinja"), None)
