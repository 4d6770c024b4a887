"""Holds a reply to its schemas: by a grammar as far as that goes, and by a check of the finished reply for the rest."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

from server.background import in_thread
from server.errors import ApiError
from server.text.conversation import OutputFormat, Tool, ToolChoice
from server.text.delta import Delta
from server.text.formats.arguments import parameters_of, schema_of
from server.text.formats.layout import ReplyLayout
from server.text.formats.tool_format import Pairs, ToolFormat
from server.text.grammar_check import TOO_LARGE, GrammarChecker
from server.text.grammars import reply_grammar
from server.text.schemas.relaxing import Relaxation, relaxations
from server.text.tokenizer import Tokenizer

_Schema = dict[str, Any]
_BROKEN = re.compile("must be|Expected |unclosed|unopened")  # as llguidance words what no relaxing mends


@dataclass(frozen=True)
class Enforcement:
    """The grammar for a request's replies, and the schemas that finished replies must still be checked against."""

    grammar: str
    checker: GrammarChecker
    output: OutputFormat | None  # where its schema has keywords that the grammar does not enforce
    tools: dict[str, _Schema]  # likewise, of the strict tools

    @property
    def leaves_checks(self) -> bool:
        return bool(self.output or self.tools)

    async def misfit(self, reply: Delta) -> str:
        """A sentence that says why the reply does not fit. Empty if it does, or if it has not come to its own end."""
        if reply.finish == "stop" and self.output and not reply.stop_string:
            reason = await self.checker.misfit(self.output.value, reply.text)
            return f"The reply does not fit the schema: {reason}." if reason else ""
        if reply.finish == "tool_calls":
            for call in reply.calls:
                if call.name not in self.tools:
                    continue
                if reason := await self.checker.misfit(self.tools[call.name], call.arguments):
                    return f"The call of {call.name!r} does not fit its schema: {reason}."
        return ""

    def error(self, misfit: str, attempts: str) -> ApiError:
        """The error for a reply that never came to fit. `attempts` is a sentence about what was tried."""
        message = f"{misfit} No grammar can enforce that, so say it in the prompt too. {attempts}"
        param = self.output.param if self.output and misfit.startswith("The reply") else "tools"
        return ApiError(400, message, param, "schema_not_met")


async def enforce(
    tokenizer: Tokenizer,
    checker: GrammarChecker,
    output: OutputFormat | None,
    layout: ReplyLayout = ReplyLayout(),  # noqa: B008 (frozen)
    format: ToolFormat | None = None,
    tools: tuple[Tool, ...] = (),
    choice: ToolChoice = ToolChoice(),  # noqa: B008 (frozen)
) -> Enforcement:
    """Builds a grammar that compiles, relaxing each schema no more than it must.

    Nearly always the first form of every schema compiles, so all are tried together before any is tried alone.
    """
    search = _GrammarSearch(tokenizer, checker, output, layout, format, tools, choice)
    try:
        text, arguments = await in_thread(search.first_forms)
        return await search.together(text, arguments)
    except ApiError:
        text = await search.fit_output()
        return await search.together(text, [await search.fit_tool(tool) for tool in tools])


@dataclass(frozen=True)
class _GrammarSearch:
    """Tries forms of one request's schemas, alone and together. A relaxation of None keeps the output as it is."""

    tokenizer: Tokenizer
    checker: GrammarChecker
    output: OutputFormat | None
    layout: ReplyLayout
    format: ToolFormat | None
    tools: tuple[Tool, ...]
    choice: ToolChoice

    def first_forms(self) -> tuple[Relaxation | None, list[Relaxation]]:
        """The strictest form of the output's schema, and of each tool's."""
        text = None
        if self.output and self.output.kind == "json":
            text = next(relaxations(self.output.value, self.output.param))
        return text, [next(relaxations(schema_of(tool), "tools")) for tool in self.tools]

    async def together(self, text: Relaxation | None, arguments: list[Relaxation]) -> Enforcement:
        """Compiles the whole reply's grammar from these forms of its schemas."""
        output = self.output
        if output and text:
            output = replace(output, value=text.schema)
        tools = []
        tools_to_check = {}
        for tool, form in zip(self.tools, arguments, strict=True):
            tools.append(replace(tool, parameters=form.schema))
            if tool.strict and (form.needs_check or _is_held_loosely(tool, self.format)):
                tools_to_check[tool.name] = schema_of(tool)
        param = output.param if output and not tools else "tools"
        grammar = await self._compile(param, output, self.layout, self.format, tuple(tools), self.choice)
        output_to_check = self.output if text and text.needs_check else None
        return Enforcement(grammar, self.checker, output_to_check, tools_to_check)

    async def fit_output(self) -> Relaxation | None:
        """The first form of the output's schema that compiles alone."""
        output = self.output
        if output is None:
            return None
        if output.kind != "json":
            await self._compile(output.param, output)
            return None

        def alone(schema: _Schema) -> Awaitable[str]:
            return self._compile(output.param, replace(output, value=schema))

        return await _fit(output.value, output.param, alone)

    async def fit_tool(self, tool: Tool) -> Relaxation:
        """The first form of the tool's schema that compiles alone.

        Only a strict tool is promised its schema, so the others must not fail a request over theirs.
        """

        def alone(schema: _Schema) -> Awaitable[str]:
            tools = (replace(tool, parameters=schema),)
            return self._compile("tools", None, ReplyLayout(), self.format, tools, ToolChoice("required"))

        try:
            return await _fit(schema_of(tool), "tools", alone)
        except ApiError as error:
            if tool.strict or tool.custom:
                raise ApiError(error.status, f"Tool {tool.name!r}: {error.message}", "tools", error.code) from None
            return Relaxation({"type": "object"}, needs_check=False)

    async def _compile(self, param: str, *parts: Any) -> str:
        """The grammar that `reply_grammar` makes of the parts. Raises ApiError, blaming `param`, if it is not sound."""
        grammar = await in_thread(reply_grammar, self.tokenizer, *parts)
        await self.checker.check(grammar, param)
        return grammar


def _is_held_loosely(tool: Tool, format: ToolFormat | None) -> bool:
    """Whether the format keeps a grammar from enforcing all of the tool's schema.

    Arguments that come one by one have no rule for the whole object, nor nested ones for a whole array.
    """
    if format is None or not isinstance(format.arguments, Pairs):
        return False
    return bool(format.arguments.item) or parameters_of(schema_of(tool)) is None


async def _fit(schema: _Schema, param: str, compile_it: Callable[[_Schema], Awaitable[str]]) -> Relaxation:
    """The first form that compiles. Failing all, the error is that of the plainest, which is the second."""
    forms = relaxations(schema, param)
    errors: list[ApiError] = []
    while form := await in_thread(lambda: next(forms, None)):
        try:
            await compile_it(form.schema)
            return form
        except ApiError as error:
            if "Unsatisfiable" in error.message:
                raise
            errors.append(error)
            is_hopeless = error.code == TOO_LARGE or error.status != 400 or _BROKEN.search(error.message)
            if len(errors) == 2 and is_hopeless:
                break
    raise errors[1]
