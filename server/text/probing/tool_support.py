"""Finds out what a chat template does with tools, and which format reads its calls back."""

from dataclasses import dataclass, replace
from typing import Any

from server.text.conversation import Conversation, Message
from server.text.formats.arguments import read_literal
from server.text.formats.conventions import (
    HARMONY,
    HARMONY_LAYOUT,
    HERMES,
    KIMI_ID,
    LFM2,
    UNWRITTEN,
    name_of,
    with_habits,
)
from server.text.formats.layout import Layout
from server.text.formats.tool_format import ToolFormat
from server.text.parsing.delta_builder import DeltaBuilder
from server.text.parsing.parser import TagSyntax
from server.text.probing.call_format import NUMBERS, CallSamples, derive_format
from server.text.probing.turns import ANSWER, KEYS, QUESTION, RESULT, THOUGHT, TOOL, Turns

_FIRST, _SECOND = {KEYS[0]: 70001}, {KEYS[0]: 70002}
_MIXED: dict[str, Any] = {**NUMBERS, "probe_c": "two words", "probe_d": [{"k": "v"}]}


@dataclass(frozen=True)
class ToolSupport:
    """The model's format, and what its template renders by itself. The rest is written into the messages."""

    format: ToolFormat | None  # None: only the model's response template can read it
    describes_tools: bool = False
    writes_calls: bool = False
    writes_several_calls: bool = False  # in one message
    writes_results: bool = False
    arguments_as_text: bool = False  # it wants JSON text, where most want an object
    text_joins_thinking: bool = False  # it has no other place for text that comes before a call
    short_ids: bool = False  # of nine letters and digits


BUILT_IN = ToolSupport(HERMES)


def find_tool_support(turns: Turns, layout: Layout, source: str, added_tokens: str) -> ToolSupport:
    """With no format, the template's own is unknown to us."""
    asking = turns.render(Conversation([Message("user", QUESTION)], tools=(TOOL,)), False)
    describes = TOOL.description in asking
    turns = _fitted(replace(turns, tools=(TOOL,) if describes else ()))
    if _shows(one := turns.loop(_FIRST), _FIRST):
        format = _read_format(turns, layout)
        support = _with_calls(turns, ToolSupport(format, describes, writes_results=RESULT in one))
    else:
        format = _unwritten_format(asking if describes else "", source, added_tokens)
        support = ToolSupport(format, describes, writes_results=turns.takes_results())
    return support if format or describes else BUILT_IN


def _fitted(turns: Turns) -> Turns:
    """With arguments and ids in the form that the template makes sense of."""
    as_object, as_text = turns.loop(_FIRST), replace(turns, arguments_as_text=True).loop(_FIRST)
    if f'{{"{KEYS[0]}"' in as_text and (not _shows(as_object, _FIRST) or f"{{'{KEYS[0]}'" in as_object):
        turns = replace(turns, arguments_as_text=True)
    # Kimi's template writes a call's id, and counts on that to hold the name.
    shown = turns.reply(_FIRST).removeprefix(turns.prompt(add_generation_prompt=False))
    return turns if TOOL.name in shown else replace(turns, id_pattern=KIMI_ID)


def _with_calls(turns: Turns, support: ToolSupport) -> ToolSupport:
    with_both = turns.loop(_FIRST, text=ANSWER, thought=THOUGHT)
    is_misplaced = ANSWER in with_both.partition(RESULT)[2] and THOUGHT in with_both
    refuses_long_ids = not replace(turns, id_pattern=f"call_{turns.id_pattern}").loop(_FIRST)
    return replace(
        support,
        writes_calls=_shows(turns.loop(_FIRST, text=ANSWER), _FIRST) or not support.format,
        writes_several_calls=_shows(turns.loop(_FIRST, _SECOND), _SECOND),
        arguments_as_text=turns.arguments_as_text,
        text_joins_thinking=is_misplaced or (not with_both and bool(turns.loop(_FIRST, thought=THOUGHT))),
        short_ids=refuses_long_ids or bool(support.format and name_of(support.format) == "mistral"),
    )


def _read_format(turns: Turns, layout: Layout) -> ToolFormat | None:
    if layout is HARMONY_LAYOUT:
        return HARMONY
    samples = CallSamples(turns, layout)
    if (derived := derive_format(samples, layout)) and _reads(derived, layout, samples.text(_MIXED), _MIXED):
        return with_habits(derived)
    # Some templates for these models render calls more carelessly than the models write them.
    return next((each for each in (HERMES, LFM2) if _reads(each, layout, samples.text(_FIRST), _FIRST)), None)


def _unwritten_format(asking: str, source: str, added_tokens: str) -> ToolFormat | None:
    if asking and (LFM2.trigger in added_tokens or "<|tool_list_start|>" in asking):
        return LFM2
    if HERMES.trigger in asking and '"arguments"' in asking:
        return HERMES
    return next((each for each in UNWRITTEN if each.trigger in source), None)


def _shows(rendered: str, arguments: dict[str, int]) -> bool:
    return str(arguments[KEYS[0]]) in rendered


def _reads(format: ToolFormat, layout: Layout, text: str, arguments: dict[str, Any]) -> bool:
    builder = DeltaBuilder(0)
    parser = TagSyntax(replace(layout, thinking=None), format, {TOOL.name: TOOL}).parser(builder)
    parser.push(text)
    parser.end(cut=False)
    found = [(call.name, read_literal(call.arguments)) for delta in builder.drain() for call in delta.calls]
    return found == [(TOOL.name, arguments)]
