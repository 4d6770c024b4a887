"""Describes how a template spells calls, by finding the made-up names and values in what it renders."""

import json
import re
from typing import Any

from server.text.formats.arguments import KINDS
from server.text.formats.layout import ReplyLayout
from server.text.formats.pattern import (
    ID,
    INDEX,
    KEY,
    NAME,
    TAG,
    before_placeholders,
    common_end,
    common_start,
    has_placeholder,
)
from server.text.formats.tool_format import Envelope, Object, Pair, Pairs, ToolFormat
from server.text.probing.template_probe import ANSWER, KEYS, TOOL, TemplateProbe

NUMBERS = {KEYS[0]: 70001, KEYS[1]: 70002}
_NUMBERS_IN_ORDER = [str(part) for key, number in NUMBERS.items() for part in (key, number)]
_TEXT = "probe-text"
_ROUGH_TEXT = "probe<\ntext"  # some templates wrap text that looks like markup
_OBJECT = re.compile(
    r"\{\s*" + r"\s*,\s*".join(rf"""(["']?){key}["']?\s*:\s*{NUMBERS[key]}""" for key in KEYS) + r"\s*\}"
)
_OTHER_VALUES: dict[str, tuple[Any, str]] = {
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([70001], r"\[\s*70001\s*\]"),
    "object": ({"k": 70001}, r"\{[^{]*70001\s*\}"),
}
_ELEMENTS = re.compile(r"<{0}>{1}(\S*?)</{0}>\1<{2}>{3}\1</{2}>".format(*_NUMBERS_IN_ORDER))
_ID_MEMBER = re.compile(rf', *"\w+": *"{ID}"')
_ID_AFTER_NAME = re.compile(rf"(?<={NAME})(?:{TAG.pattern}){ID}")


class CallSamples:
    """What the model would write to make calls: the template's rendering, without the turn around it."""

    def __init__(self, probe: TemplateProbe, layout: ReplyLayout) -> None:
        self._probe = probe
        self._layout = layout
        lead, _, self._tail = probe.reply(text=ANSWER).partition(ANSWER)
        self._header = lead.rstrip().removesuffix(layout.text_openers[0]) if layout.has_headers else lead

    def text(self, *arguments: dict[str, Any]) -> str:
        """The text of a reply with one call for each of the arguments."""
        layout = self._layout
        text = self._probe.reply(*arguments)
        text = text.removeprefix(common_start(text, self._header))
        if layout.thinking and layout.thinking.closer != layout.text_closer:
            text = text.rpartition(layout.thinking.closer)[2]
        for empty_part in (layout.text_openers[0], *layout.fillers):
            text = text.removeprefix(empty_part)
        if not layout.has_headers:
            text = text.removesuffix(common_end(text, self._tail))
        return self._probe.written(text).rstrip()

    def pattern(self, *arguments: dict[str, Any]) -> str:
        """As `text`, with placeholders for the tool's name and for each call's id and number."""
        text = re.sub(r"probe000\d", ID, self.text(*arguments).replace(TOOL.name, NAME))
        return re.sub(r'(?<=[:"])\d(?!\w)', INDEX, text)


def derive_format(samples: CallSamples, layout: ReplyLayout) -> ToolFormat | None:
    """Guesses the format from the samples. The guess is worth nothing until it has read them back."""
    one = samples.pattern(NUMBERS)
    found = _find_object(samples, one) or _find_elements(samples, one) or _find_pairs(samples, one)
    if not found:
        return None
    arguments, body = found
    start, _, tail = one.partition(body)
    opener = before_placeholders(start)
    head = start.removeprefix(opener)
    again = None
    closer = ""
    before_tags = ""
    if isinstance(arguments, Pairs) and arguments.item:
        before_tags = arguments.spellings[0].head.removesuffix(f"<{KEY}>")
    trigger = _trigger(opener, layout, len(before_tags))
    parts = samples.pattern(NUMBERS, NUMBERS).split(body)
    if len(parts) == 3 and parts[1].endswith(head):
        between = parts[1].removesuffix(head)
        tail = common_start(between, parts[2]).rstrip()
        again = between.removeprefix(tail)
        closer = parts[2].removeprefix(tail)
    elif trigger and "[" not in opener.partition(trigger)[2]:  # the template takes one call, and the model may repeat
        again = opener
    is_named = NAME in head or isinstance(arguments, Envelope)
    is_distinct = trigger or layout.has_headers or (isinstance(arguments, Envelope) and not (opener + head).strip())
    if not (is_named and is_distinct) or has_placeholder(f"{tail}{again}{closer}"):
        return None
    heads = tuple(dict.fromkeys([head, _ID_AFTER_NAME.sub("", head)]))
    return ToolFormat(
        trigger=trigger, openers=(opener,), heads=heads, arguments=arguments, tail=tail, again=again, closers=(closer,)
    )


def _trigger(opener: str, layout: ReplyLayout, start: int) -> str:
    """The start of the opener by which a call is noticed in text: as far as its first tag from `start` on.

    Where messages have headers, a call needs no trigger unless it has such a tag.
    """
    opener = opener.strip()
    if tag := TAG.search(opener, start):
        return opener[: tag.end()]
    return "" if layout.has_headers else opener.rstrip('[{" \n')


def _find_object(samples: CallSamples, one: str) -> tuple[Object | Envelope, str] | None:
    """Recognizes arguments that are one object. Gives their description, and their text in `one`, a call's pattern."""
    found = _OBJECT.search(one)
    if not found:
        return None
    body = found[0]
    has_quoted_keys = bool(found[1])
    if not has_quoted_keys:
        quoted = re.search(rf"{KEYS[0]}\s*:\s*(\S+){_TEXT}\1", samples.pattern({KEYS[0]: _TEXT}))
        return (Object(quoted[1]), body) if quoted else None
    # The object around them, if there is one, is an envelope.
    before = one[: found.start()]
    before = before[max(before.rfind("{"), 0) :]
    after = one[found.end() :]
    after = after[: after.find("}") + 1]
    try:
        key_of = {value: key for key, value in json.loads(f"{before}0{after}").items()}
        name_key = key_of[NAME]
        arguments_key = key_of[0]
    except (ValueError, LookupError, TypeError, AttributeError):
        return Object(), body
    afters = tuple(dict.fromkeys([_ID_MEMBER.sub("", after), after]))
    return Envelope(before, afters, name_key, arguments_key), before + body + after


def _find_elements(samples: CallSamples, one: str) -> tuple[Pairs, str] | None:
    """As `_find_object`, where each key is a tag of its own, as in XML. A token may stand before every tag."""
    if not (found := _ELEMENTS.search(one)):
        return None
    item = re.search(rf"<(\w+)>{NUMBERS[KEYS[0]]}", samples.pattern({KEYS[0]: [NUMBERS[KEYS[0]]]}))
    pair = Pair(f"{found[1]}<{KEY}>", f"{found[1]}</{KEY}>")
    return Pairs((pair,), item=item[1] if item else ""), found[1] + found[0]


def _find_pairs(samples: CallSamples, one: str) -> tuple[Pairs, str] | None:
    """As `_find_object`, for any other way to write keys and values one by one. Each type of value is tried."""
    found = re.fullmatch("(.*?)".join(["", *_NUMBERS_IN_ORDER, ""]), one, re.DOTALL)
    if not found:
        return None
    start, middle, between, _, end = found.groups()
    tail = common_start(between, end).rstrip()
    opening = common_end(start, between.removeprefix(tail))
    start = start.removesuffix(opening)
    end = end.removeprefix(tail)

    def pair_with(value: Any) -> str:
        return samples.pattern({KEYS[0]: value}).removeprefix(start).removesuffix(end).replace(KEYS[0], KEY)

    number = (f"{opening}{KEY}{middle}", tail)
    kinds = {number: {"number"}}  # by the head and the tail that values of these types have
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
