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
from server.text.parsing.scanner import SPACE, Emit, Reading, Scanner, discard

_BARE = re.compile(r"[^,:{}\[\]<]*")
_QUOTES = "\"'"
_BRACKETS = {"array": ("[", "]"), "object": ("{", "}")}
_DEEPEST = 64


def read_quoted(scanner: Scanner, quote: str, emit: Emit) -> Reading[bool]:
    """Reads an object with bare keys and `quote` around its strings. JSON's and Python's strings are read too."""
    depth = 0
    while True:
        if (yield from scanner.accept(quote)):
            if not (yield from _read_text(scanner, (quote,), emit)):
                return False
        else:
            char = yield from scanner.peek()
            if not char or (depth == 0 and char != "{"):
                return False
            if char in "{[]},:":
                yield from scanner.take(char)
                emit(f"{char} " if char in ",:" else char)
                if char in "{[":
                    depth += 1
                elif char in "]}":
                    depth -= 1
            elif char in _QUOTES:
                text = yield from scanner.whole_value(_QUOTES)
                if text is None:
                    return False
                emit(dump(read_literal(text)))
            elif not (yield from _read_bare_word(scanner, emit)):
                return False
        if depth == 0:
            return True


def _read_bare_word(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Reads a key, or a value such as a number, that has no quotes."""
    pieces: list[str] = []
    yield from scanner.span(_BARE, pieces.append)
    following = yield from scanner.peek()
    if following in ("", "<"):
        return False
    word = "".join(pieces).strip()
    emit(dump(word if following == ":" else read_literal(word)))
    return True


def read_pairs(scanner: Scanner, pairs: Pairs, tail: str, schema: dict[str, Any], emit: Emit) -> Reading[bool]:
    """Reads arguments that come one by one, up to the call's `tail`.

    What is broken is left open, so that nobody takes it for the whole.
    """
    if pairs.are_keywords and (yield from scanner.accept("**")):
        return (yield from scanner.value(emit))
    emit("{")
    if not (yield from _PairReader(scanner, pairs, schema, emit).members(schema)):
        return False
    start_of_tail = "".join(atoms(tail.strip())[:1])
    if (yield from scanner.attempt(match(scanner, start_of_tail), only_look=True)) is None:
        return False
    emit("}")
    return True


class _PairReader:
    """Reads pairs, which may hold pairs in turn, by the schema `root` of a tool's arguments."""

    def __init__(self, scanner: Scanner, pairs: Pairs, root: dict[str, Any], emit: Emit) -> None:
        self._scanner = scanner
        self._pairs = pairs
        self._root = root
        self._emit = emit

    def members(self, schema: dict[str, Any], of_array: bool = False, depth: int = 0) -> Reading[bool]:
        """Reads the members of an object or an array, and emits them without its brackets."""
        properties = schema.get("properties")
        comma = ""
        while found := (yield from _read_key(self._scanner, self._pairs)):
            key, pair = found
            if of_array:
                member = schema.get("items")
                self._emit(comma)
            else:
                member = properties.get(key) if isinstance(properties, dict) else None
                self._emit(f"{comma}{dump(key)}: ")
            comma = ", "
            options = options_of(member if isinstance(member, dict) else {}, self._root)
            if not (yield from self._value(pair, options, depth)):
                return False
            yield from skip_any(self._scanner, (self._pairs.separator,))
        return True

    def _value(self, pair: Pair, options: list[dict[str, Any]], depth: int) -> Reading[bool]:
        """Reads a value that fits one of the schemas in `options`, and its pair's tail."""
        kind = yield from self._nested_kind(pair, kinds_of(options), depth)
        if kind is None:
            return (yield from _read_value(self._scanner, pair, options, self._emit))
        schema = next((each for each in options if each.get("type") == kind), {})
        opening, closing = _BRACKETS[kind]
        self._emit(opening)
        if not (yield from self.members(schema, of_array=kind == "array", depth=depth + 1)):
            return False
        if not (yield from self._scanner.accept(pair.tail)):
            return False
        self._emit(closing)
        return True

    def _nested_kind(self, pair: Pair, kinds: frozenset[str], depth: int) -> Reading[str | None]:
        """Gives "array" or "object" if the next value is made of pairs, and otherwise None. Reads nothing."""
        scanner = self._scanner
        if not (self._pairs.item and depth < _DEEPEST and kinds & {"array", "object"}):
            return None
        inner = yield from scanner.attempt(_read_key(scanner, self._pairs), only_look=True)
        is_empty = "string" not in kinds and (yield from scanner.attempt(scanner.take(pair.tail), only_look=True))
        if inner:
            key, _ = inner
            return "array" if "array" in kinds and key == self._pairs.item else "object"
        if is_empty:
            return "array" if "array" in kinds else "object"
        return None


def _read_key(scanner: Scanner, pairs: Pairs) -> Reading[tuple[str, Pair] | None]:
    """Reads a pair's head, if one comes next, and gives its key and its spelling."""
    for pair in sorted(pairs.spellings, key=lambda pair: -len(pair.head)):  # one head may be the start of another
        if key := (yield from scanner.attempt(_match_key(scanner, pair))):
            yield from scanner.take(pair.head[len(pair.head.rstrip()) :])
            return key, pair.named(key)
    return None


def _match_key(scanner: Scanner, pair: Pair) -> Reading[str | None]:
    key = yield from match(scanner, pair.head)
    return None if key and key.startswith("/") and KEY in pair.tail else key  # which is a closing tag


def _read_value(scanner: Scanner, pair: Pair, options: list[dict[str, Any]], emit: Emit) -> Reading[bool]:
    """Reads a value that holds no pairs, and its pair's tail."""
    if not pair.tail:
        yield from scanner.span(SPACE)
        literal = yield from scanner.whole_value(_QUOTES)
        if literal is None:
            return False
        if literal.startswith(tuple(_QUOTES)):
            # Templates that put quotes around a string without escaping it teach the model to do the same.
            literal = literal.replace("\n", "\\n")
        emit(dump(read_literal(literal)))
        return True
    ends = (pair.tail, pair.tail.lstrip())
    may_be_bare = "string" in pair.kinds
    if pair.kinds == {"string"} or (may_be_bare and all(map(is_free_text, options))):
        return (yield from _read_text(scanner, ends, emit))
    pieces: list[str] = []
    end = yield from scanner.until(ends, pieces.append)
    if not end:
        return False
    text = "".join(pieces)
    value = read_literal(text)
    emit(dump(text if may_be_bare and _is_string(text, value, options) else value))
    return (yield from scanner.take(end))


def _is_string(text: str, value: Any, options: list[dict[str, Any]]) -> bool:
    """Whether bare text is meant as a string, and not as the `value` that it spells. Only schemas tell "1" from 1."""
    if any(text in words_of(each) for each in options):
        return True
    if is_text_or_null(options) and value is not None:
        return True
    kinds = kinds_of(options)
    return "string" in kinds and kind_of(value) not in kinds


def _read_text(scanner: Scanner, ends: tuple[str, ...], emit: Emit) -> Reading[bool]:
    """Reads bare text through one of the `ends`, and emits it as a JSON string while it comes."""
    # Text that is read again after the reply has ended is all there, unless its closing tag never came.
    whole = scanner.ended and bool((yield from scanner.attempt(scanner.until(ends, discard), only_look=True)))

    def within_quotes(text: str) -> None:
        if not scanner.ended or whole:  # otherwise it is the start of a closing tag
            emit(dump(text)[1:-1])

    emit('"')
    end = yield from scanner.until(ends, within_quotes)
    if not end:
        return False
    emit('"')
    return (yield from scanner.take(end))
