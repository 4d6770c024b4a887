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
from server.text.formats.layout import Layout
from server.text.formats.tool_format import Pairs, ToolFormat
from server.text.grammar_check import TOO_LARGE, GrammarChecker
from server.text.grammars import reply_grammar
from server.text.schemas.relaxing import relaxations
from server.text.tokenizer import Tokenizer

_Schema = dict[str, Any]
_Fitted = tuple[Any, bool]  # a schema for the grammar, and whether that leaves something to check
_BROKEN = re.compile("must be|Expected |unclosed|unopened")  # as llguidance words what no relaxing mends


@dataclass(frozen=True)
class Enforcement:
    grammar: str
    checker: GrammarChecker
    output: OutputFormat | None  # where its schema has keywords that the grammar does not enforce
    tools: dict[str, _Schema]  # likewise, of the strict tools

    @property
    def leaves_checks(self) -> bool:
        return bool(self.output or self.tools)

    async def misfit(self, reply: Delta) -> str:
        """A sentence, if the reply has come to its own end and does not fit."""
        if reply.finish == "stop" and self.output and not reply.stop_string:
            reason = await self.checker.misfit(self.output.value, reply.text)
            return reason and f"The reply does not fit the schema: {reason}."
        for call in reply.calls if reply.finish == "tool_calls" else ():
            if call.name in self.tools and (reason := await self.checker.misfit(self.tools[call.name], call.arguments)):
                return f"The call of {call.name!r} does not fit its schema: {reason}."
        return ""

    def error(self, misfit: str, attempts: str) -> ApiError:
        message = f"{misfit} No grammar can enforce that, so say it in the prompt too. {attempts}"
        is_text = self.output and misfit.startswith("The reply")
        return ApiError(400, message, self.output.param if self.output and is_text else "tools", "schema_not_met")


async def enforce(
    tokenizer: Tokenizer,
    checker: GrammarChecker,
    output: OutputFormat | None,
    layout: Layout = Layout(),  # noqa: B008 (frozen)
    format: ToolFormat | None = None,
    tools: tuple[Tool, ...] = (),
    choice: ToolChoice = ToolChoice(),  # noqa: B008 (frozen)
) -> Enforcement:
    """Nearly always the first form of every schema compiles, so all are tried together before any is tried alone."""

    async def compiled(param: str, *parts: Any) -> str:
        await checker.check(grammar := await in_thread(reply_grammar, tokenizer, *parts), param)
        return grammar

    async def together(text: _Fitted, arguments: list[_Fitted]) -> Enforcement:
        held = output and replace(output, value=text[0])
        fitted = tuple(replace(tool, parameters=schema) for tool, (schema, _) in zip(tools, arguments, strict=True))
        grammar = await compiled(
            output.param if output and not tools else "tools", held, layout, format, fitted, choice
        )
        unsure = {
            tool.name: schema_of(tool)
            for tool, (_, is_open) in zip(tools, arguments, strict=True)
            if tool.strict and (is_open or _is_held_loosely(tool, format))
        }
        return Enforcement(grammar, checker, output if text[1] else None, unsure)

    def first_forms() -> tuple[_Fitted, list[_Fitted]]:
        is_json = output and output.kind == "json"
        text = next(relaxations(output.value, output.param)) if output and is_json else (output and output.value, False)
        return text, [next(relaxations(schema_of(tool), "tools")) for tool in tools]

    async def fit_output(output: OutputFormat) -> _Fitted:
        if output.kind != "json":
            await compiled(output.param, output)
            return output.value, False
        return await _fit(output.value, output.param, lambda each: compiled(output.param, replace(output, value=each)))

    async def fit_tool(tool: Tool) -> _Fitted:
        """Only a strict tool is promised its schema, so the others must not fail a request over theirs."""

        def alone(schema: _Schema) -> Awaitable[str]:
            return compiled(
                "tools", None, Layout(), format, (replace(tool, parameters=schema),), ToolChoice("required")
            )

        try:
            return await _fit(schema_of(tool), "tools", alone)
        except ApiError as error:
            if tool.strict or tool.custom:
                raise ApiError(error.status, f"Tool {tool.name!r}: {error.message}", "tools", error.code) from None
            return {"type": "object"}, False

    try:
        return await together(*await in_thread(first_forms))
    except ApiError:
        text = await fit_output(output) if output else (None, False)
        return await together(text, [await fit_tool(tool) for tool in tools])


def _is_held_loosely(tool: Tool, format: ToolFormat | None) -> bool:
    """Arguments that come one by one have no rule for the whole object, nor nested ones for a whole array."""
    pairs = format and format.arguments
    return isinstance(pairs, Pairs) and bool(pairs.item or parameters_of(schema_of(tool)) is None)


async def _fit(schema: _Schema, param: str, compile_it: Callable[[_Schema], Awaitable[str]]) -> _Fitted:
    """The first form that compiles. Failing all, the error is that of the plainest, which is the second."""
    forms, errors = relaxations(schema, param), list[ApiError]()
    while form := await in_thread(lambda: next(forms, None)):
        try:
            await compile_it(form[0])
            return form
        except ApiError as error:
            if "Unsatisfiable" in error.message:
                raise
            errors.append(error)
            if len(errors) == 2 and (error.code == TOO_LARGE or error.status != 400 or _BROKEN.search(error.message)):
                break
    raise errors[1]
