"""Describes how a template spells calls, by finding the made-up names and values in what it renders."""

import json
import re
from dataclasses import replace
from typing import Any

from server.text.formats.arguments import KINDS
from server.text.formats.layout import Layout
from server.text.formats.pattern import ID, INDEX, KEY, NAME, TAG, before_slots, common_end, common_start, has_slot
from server.text.formats.tool_format import Envelope, Object, Pair, Pairs, ToolFormat
from server.text.probing.turns import ANSWER, KEYS, TOOL, Turns

NUMBERS = {KEYS[0]: 70001, KEYS[1]: 70002}
_TEXT, _ROUGH_TEXT = "probe-text", "probe<\ntext"  # some templates wrap text that looks like markup
_OBJECT = re.compile(
    r"\{\s*" + r"\s*,\s*".join(rf"""(["']?){key}["']?\s*:\s*{NUMBERS[key]}""" for key in KEYS) + r"\s*\}"
)
_OTHER_VALUES: dict[str, tuple[Any, str]] = {
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([70001], r"\[\s*70001\s*\]"),
    "object": ({"k": 70001}, r"\{[^{]*70001\s*\}"),
}
_ELEMENTS = re.compile(
    r"<{0}>{1}(\S*?)</{0}>\1<{2}>{3}\1</{2}>".format(*(mark for pair in NUMBERS.items() for mark in pair))
)
_ID_MEMBER = re.compile(rf', *"\w+": *"{ID}"')
_ID_AFTER_NAME = re.compile(rf"(?<={NAME})(?:{TAG.pattern}){ID}")


class CallSamples:
    """What the model would write to make calls: the template's rendering, without the turn around it."""

    def __init__(self, turns: Turns, layout: Layout) -> None:
        self._turns, self._layout = turns, layout
        lead, _, self._tail = turns.reply(text=ANSWER).partition(ANSWER)
        self._header = lead.rstrip().removesuffix(layout.text_openers[0]) if layout.has_headers else lead

    def text(self, *arguments: dict[str, Any]) -> str:
        layout, text = self._layout, self._turns.reply(*arguments)
        text = text.removeprefix(common_start(text, self._header))
        if layout.thinking and layout.thinking.closer != layout.text_closer:
            text = text.rpartition(layout.thinking.closer)[2]
        for empty_part in (layout.text_openers[0], *layout.fillers):
            text = text.removeprefix(empty_part)
        if not layout.has_headers:
            text = text.removesuffix(common_end(text, self._tail))
        return self._turns.written(text).rstrip()

    def pattern(self, *arguments: dict[str, Any]) -> str:
        text = re.sub(r"probe000\d", ID, self.text(*arguments).replace(TOOL.name, NAME))
        return re.sub(r'(?<=[:"])\d(?!\w)', INDEX, text)


def derive_format(samples: CallSamples, layout: Layout) -> ToolFormat | None:
    """A guess, which is worth nothing until it has read the samples back."""
    one = samples.pattern(NUMBERS)
    if not (found := _find_object(samples, one) or _find_elements(samples, one) or _find_pairs(samples, one)):
        return None
    arguments, body = found
    start, _, end = one.partition(body)
    opener = before_slots(start)
    head, tail, again, closer = start.removeprefix(opener), end, None, ""
    before_tags = (
        arguments.spellings[0].head.removesuffix(f"<{KEY}>") if isinstance(arguments, Pairs) and arguments.item else ""
    )
    trigger = _trigger(opener, layout, len(before_tags))
    parts = samples.pattern(NUMBERS, NUMBERS).split(body)
    if len(parts) == 3 and parts[1].endswith(head):
        between = parts[1].removesuffix(head)
        tail = common_start(between, parts[2]).rstrip()
        again, closer = between.removeprefix(tail), parts[2].removeprefix(tail)
    elif trigger and "[" not in opener.partition(trigger)[2]:  # the template takes one call, and the model may repeat
        again = opener
    is_named = NAME in head or isinstance(arguments, Envelope)
    is_distinct = trigger or layout.has_headers or (isinstance(arguments, Envelope) and not (opener + head).strip())
    if not (is_named and is_distinct) or has_slot(f"{tail}{again}{closer}"):
        return None
    heads = tuple(dict.fromkeys([head, _ID_AFTER_NAME.sub("", head)]))
    return ToolFormat(
        trigger=trigger, openers=(opener,), heads=heads, arguments=arguments, tail=tail, again=again, closers=(closer,)
    )


def _trigger(opener: str, layout: Layout, start: int) -> str:
    """As far as its first tag. Where messages have headers, a call needs none unless it has such a tag."""
    opener = opener.strip()
    if tag := TAG.search(opener, start):
        return opener[: tag.end()]
    return "" if layout.has_headers else opener.rstrip('[{" \n')


def _find_object(samples: CallSamples, one: str) -> tuple[Object | Envelope, str] | None:
    if not (found := _OBJECT.search(one)):
        return None
    if not found[1]:
        quoted = re.search(rf"{KEYS[0]}\s*:\s*(\S+){_TEXT}\1", samples.pattern({KEYS[0]: _TEXT}))
        return (Object(quoted[1]), found[0]) if quoted else None
    before, after = one[: found.start()], one[found.end() :]
    before, after = before[max(before.rfind("{"), 0) :], after[: after.find("}") + 1]
    try:
        keys = {value: key for key, value in json.loads(f"{before}0{after}").items()}
        envelope = Envelope(before, (after,), keys[NAME], keys[0])
    except (ValueError, LookupError, TypeError, AttributeError):
        return Object(), found[0]
    return replace(envelope, afters=tuple(dict.fromkeys([_ID_MEMBER.sub("", after), after]))), before + found[0] + after


def _find_elements(samples: CallSamples, one: str) -> tuple[Pairs, str] | None:
    """Each key is a tag of its own, as in XML. A token may stand before every tag."""
    if not (found := _ELEMENTS.search(one)):
        return None
    item = re.search(rf"<(\w+)>{NUMBERS[KEYS[0]]}", samples.pattern({KEYS[0]: [NUMBERS[KEYS[0]]]}))
    pair = Pair(f"{found[1]}<{KEY}>", f"{found[1]}</{KEY}>")
    return Pairs((pair,), item=item[1] if item else ""), found[1] + found[0]


def _find_pairs(samples: CallSamples, one: str) -> tuple[Pairs, str] | None:
    marks = [str(mark) for pair in NUMBERS.items() for mark in pair]
    if not (found := re.fullmatch("(.*?)".join(["", *marks, ""]), one, re.DOTALL)):
        return None
    start, middle, between, _, end = found.groups()
    tail = common_start(between, end).rstrip()
    opening = common_end(start, between.removeprefix(tail))
    start, end = start.removesuffix(opening), end.removeprefix(tail)

    def pair_with(value: Any) -> str:
        return samples.pattern({KEYS[0]: value}).removeprefix(start).removesuffix(end).replace(KEYS[0], KEY)

    number = (f"{opening}{KEY}{middle}", tail)
    kinds = {number: {"number"}}
    for kind, (value, spelling) in _OTHER_VALUES.items():
        found = re.fullmatch(f"(.*?)(?:{spelling}){re.escape(tail)}", pair_with(value), re.DOTALL)
        kinds.setdefault((found[1], tail) if found else number, set()).add(kind)
    if pair_with(_TEXT) not in [f"{quote}{_TEXT}{quote}".join(number) for quote in "\"'"]:
        for text in (_TEXT, _ROUGH_TEXT):
            head, shown, closing = pair_with(text).partition(text)
            if shown and closing:
                kinds.setdefault((head, closing), set()).add("string")
    spellings = tuple(Pair(head, closing, KINDS & each) for (head, closing), each in kinds.items())
    separator = between.removeprefix(tail).removesuffix(opening)
    return Pairs(spellings, separator), one.removeprefix(start).removesuffix(end)
