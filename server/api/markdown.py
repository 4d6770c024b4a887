"""Parses a reply's Markdown for the web page, which builds elements from the tree and never parses any markup."""

from typing import Any

from fastapi import APIRouter, Request, Response
from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode
from pydantic import Field

from server.api.fields import Fields
from server.background import in_thread
from server.errors import ApiError
from server.http.body import read_body
from server.http.reply import JsonResponse

router = APIRouter(include_in_schema=False)

Node = str | list[Any]  # text, or a tag, its attributes and its children
_PARSER = MarkdownIt("js-default", {"breaks": True, "html": False, "maxNesting": 20}).disable("entity")
_SCHEMES = ("http://", "https://", "mailto:")


class _Text(Fields):
    text: str = Field(max_length=200_000)


@router.post("/v1/overview/markdown")
async def parse_markdown(request: Request) -> Response:
    text = (await read_body(request, _Text)).text
    try:
        return JsonResponse(await in_thread(lambda: _nodes(SyntaxTreeNode(_PARSER.parse(text)))))
    except RecursionError:
        raise ApiError(400, "The text nests its emphasis too deeply.", "text") from None


def _nodes(parent: SyntaxTreeNode) -> list[Node]:
    return [each for child in parent.children for each in _converted(child)]


def _converted(node: SyntaxTreeNode) -> list[Node]:
    """An image becomes a link, so that nothing loads until the reader asks for it."""
    if node.type == "text":
        return [node.content]
    if node.type in ("fence", "code_block"):
        return [["pre", {}, [["code", {}, [node.content]]]]]
    if node.type == "code_inline":
        return [["code", {}, [node.content]]]
    children = _nodes(node)
    if node.type in ("link", "image"):
        address = str(node.attrs.get("href") or node.attrs.get("src") or "")
        return [["a", {"href": address}, children or [address]]] if address.lower().startswith(_SCHEMES) else children
    if node.type == "inline" or node.hidden:
        return children
    attributes = {"start": node.attrs["start"]} if "start" in node.attrs else {}
    if style := node.attrs.get("style"):
        attributes["className"] = str(style).removeprefix("text-align:")
    return [[node.tag, attributes, children]]
