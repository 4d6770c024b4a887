"""Turns arguments that are not written in JSON into JSON, as they come. Each reading says whether they were whole."""

import re
from typing import Any

from server.text.formats.arguments import (
    dump,
    is_free_text,
    is_text_or_null,
    kind_of,
    kinds_of,
    options_of,
    read_literal,
    words_of,
)
from server.text.formats.pattern import KEY, atoms
from server.text.formats.tool_format import Pair, Pairs
from server.text.parsing.matching import match, skip_any
from server.text.parsing.scanner import SPACE, Emit, Reading, Scanner

_BARE = re.compile(r"[^,:{}\[\]<]*")
_QUOTES = "\"'"
_BRACKETS = {"array": "[]", "object": "{}"}
_DEEPEST = 64


def read_quoted(scanner: Scanner, quote: str, emit: Emit) -> Reading[bool]:
    """An object with bare keys and `quote` around its strings. JSON's and Python's strings are read too."""
    depth = 0
    while True:
        if (yield from scanner.accept(quote)):
            if not (yield from _read_text(scanner, (quote,), emit)):
                return False
        elif not (char := (yield from scanner.peek())) or not (depth or char == "{"):
            return False
        elif char in "{[]},:":
            yield from scanner.take(char)
            emit(f"{char} " if char in ",:" else char)
            depth += (char in "{[") - (char in "]}")
        elif char in _QUOTES:
            if (text := (yield from scanner.whole_value(_QUOTES))) is None:
                return False
            emit(dump(read_literal(text)))
        else:
            pieces: list[str] = []
            yield from scanner.span(_BARE, pieces.append)
            if (following := (yield from scanner.peek())) in ("", "<"):
                return False
            word = "".join(pieces).strip()
            emit(dump(word if following == ":" else read_literal(word)))
        if not depth:
            return True


def read_pairs(scanner: Scanner, pairs: Pairs, tail: str, schema: dict[str, Any], emit: Emit) -> Reading[bool]:
    """Stops before the call's `tail`. What is broken is left open, so that nobody takes it for the whole."""
    if pairs.are_keywords and (yield from scanner.accept("**")):
        return (yield from scanner.value(emit))
    emit("{")
    if not (yield from _PairReader(scanner, pairs, schema, emit).members(schema)):
        return False
    if (yield from scanner.attempt(match(scanner, "".join(atoms(tail.strip())[:1])), only_look=True)) is None:
        return False
    emit("}")
    return True


class _PairReader:
    def __init__(self, scanner: Scanner, pairs: Pairs, root: dict[str, Any], emit: Emit) -> None:
        self._scanner, self._pairs, self._root, self._emit = scanner, pairs, root, emit

    def members(self, schema: dict[str, Any], of_array: bool = False, depth: int = 0) -> Reading[bool]:
        properties, lead = schema.get("properties"), ""
        while found := (yield from _read_key(self._scanner, self._pairs)):
            key, pair = found
            given = schema.get("items") if of_array else properties.get(key) if isinstance(properties, dict) else None
            self._emit(lead if of_array else f"{lead}{dump(key)}: ")
            lead = ", "
            options = options_of(given if isinstance(given, dict) else {}, self._root)
            if not (yield from self._value(pair, options, depth)):
                return False
            yield from skip_any(self._scanner, (self._pairs.separator,))
        return True

    def _value(self, pair: Pair, options: list[dict[str, Any]], depth: int) -> Reading[bool]:
        scanner, pairs, kinds = self._scanner, self._pairs, kinds_of(options)
        if pairs.item and depth < _DEEPEST and kinds & {"array", "object"}:
            inner = yield from scanner.attempt(_read_key(scanner, pairs), only_look=True)
            is_empty = "string" not in kinds and (yield from scanner.attempt(scanner.take(pair.tail), only_look=True))
            if inner or is_empty:
                kind = "array" if "array" in kinds and (not inner or inner[0] == pairs.item) else "object"
                schema, brackets = next((each for each in options if each.get("type") == kind), {}), _BRACKETS[kind]
                self._emit(brackets[0])
                if not (yield from self.members(schema, kind == "array", depth + 1)):
                    return False
                if is_whole := (yield from scanner.accept(pair.tail)):
                    self._emit(brackets[1])
                return is_whole
        return (yield from _read_value(scanner, pair, options, emit=self._emit))


def _read_key(scanner: Scanner, pairs: Pairs) -> Reading[tuple[str, Pair] | None]:
    for pair in sorted(pairs.spellings, key=lambda pair: -len(pair.head)):  # one head may be the start of another
        if key := (yield from scanner.attempt(_match_key(scanner, pair))):
            yield from scanner.take(pair.head[len(pair.head.rstrip()) :])
            return key, pair.named(key)
    return None


def _match_key(scanner: Scanner, pair: Pair) -> Reading[str | None]:
    key = yield from match(scanner, pair.head)
    return None if key and key.startswith("/") and KEY in pair.tail else key  # which is a closing tag


def _read_value(scanner: Scanner, pair: Pair, options: list[dict[str, Any]], emit: Emit) -> Reading[bool]:
    """Where strings are bare like other values, only the schema tells "1" from 1."""
    if not pair.tail:
        yield from scanner.span(SPACE)
        if (whole := (yield from scanner.whole_value(_QUOTES))) is not None:
            # Templates that put quotes around a string without escaping it teach the model to do the same.
            emit(dump(read_literal(whole.replace("\n", "\\n") if whole.startswith(tuple(_QUOTES)) else whole)))
        return whole is not None
    ends, may_be_bare = (pair.tail, pair.tail.lstrip()), "string" in pair.kinds
    if pair.kinds == {"string"} or (may_be_bare and all(map(is_free_text, options))):
        return (yield from _read_text(scanner, ends, emit))
    pieces: list[str] = []
    if not (end := (yield from scanner.until(ends, pieces.append))):
        return False
    value = read_literal(text := "".join(pieces))
    if may_be_bare and (
        any(text in words_of(each) for each in options)
        or (is_text_or_null(options) and value is not None)
        or ("string" in (kinds := kinds_of(options)) and kind_of(value) not in kinds)
    ):
        value = text
    emit(dump(value))
    return (yield from scanner.take(end))


def _read_text(scanner: Scanner, ends: tuple[str, ...], emit: Emit) -> Reading[bool]:
    def within_quotes(text: str) -> None:
        if not scanner.ended or whole:  # otherwise it is the start of a closing tag
            emit(dump(text)[1:-1])

    # Text that is read again after the reply has ended is all there, unless its closing tag never came.
    whole = scanner.ended and bool((yield from scanner.attempt(scanner.until(ends, len), only_look=True)))
    emit('"')
    if end := (yield from scanner.until(ends, within_quotes)):
        emit('"')
    return bool(end) and (yield from scanner.take(end))
