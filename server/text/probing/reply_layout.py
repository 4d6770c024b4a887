"""Finds the tags that a template puts around an assistant's thinking and text."""

from dataclasses import replace

from server.text.formats.conventions import HARMONY_LAYOUT, HARMONY_THINKING, RESPONSE_TAGS
from server.text.formats.layout import Layout, Thinking, find_thinking
from server.text.formats.pattern import TAG, atoms, common_start
from server.text.probing.turns import ANSWER, THOUGHT, Turns


def derive_layout(turns: Turns, source: str, declared: Thinking | None, added_tokens: str) -> Layout:
    """`declared` is what the model's response template says of its thinking."""
    if HARMONY_THINKING in source:
        return HARMONY_LAYOUT
    lead, _, tail = turns.reply(text=ANSWER).partition(ANSWER)
    before, _, after = turns.reply(text=ANSWER, thought=THOUGHT).partition(THOUGHT)
    between = after.partition(ANSWER)[0] if ANSWER in after else ""
    prompt, tail = turns.prompt(), turns.written(tail).strip()
    thinking = find_thinking(between)
    if not thinking and (layout := _by_difference(turns, common_start(prompt, lead), lead, before, between, tail)):
        return layout
    if thinking := declared or thinking or find_thinking(prompt, source, added_tokens):
        gap = before.removeprefix(prompt).partition(thinking.opener)[0]
        thinking = replace(thinking, lead=gap if gap.isspace() else "")
        if "".join(RESPONSE_TAGS) in source:
            return Layout(thinking, ("", RESPONSE_TAGS[0]), RESPONSE_TAGS[1])
    if not (opener := _text_opener(turns, lead, thinking)):
        return Layout(thinking)
    # Where one token closes everything, the text's closer ends before its next use.
    first = atoms(tail)[0] if tail else ""
    closer = first + tail.removeprefix(first).partition(first)[0] if tail else ""
    return Layout(thinking, (opener,), closer, ending=tail.removeprefix(closer))


def _text_opener(turns: Turns, lead: str, thinking: Thinking | None) -> str:
    """The tags before an answer that are neither the prompt's nor the thinking's."""
    prompt = turns.prompt()
    if thinking:
        prompt = prompt.rstrip().removesuffix(thinking.opener)
    if thinking and thinking.closer in lead:
        opener = lead.partition(thinking.closer)[2].strip()
    else:
        opener = lead.removeprefix(prompt).strip() if lead.startswith(prompt) else ""
    # More than one tag may be the turn's own header, where the template writes none for the model to go on from.
    is_tagged = TAG.fullmatch if turns.prompt() == turns.prompt(add_generation_prompt=False) else TAG.search
    return opener if is_tagged(opener) and not (thinking and thinking.opener in opener) else ""


def _by_difference(turns: Turns, header: str, lead: str, before: str, between: str, tail: str) -> Layout | None:
    """For tags that are not known: what a reply with thinking has more than one without."""
    opener, text_opener = before.removeprefix(header).rstrip(), lead.removeprefix(header).rstrip()
    closing = between.rstrip().removesuffix(text_opener).strip()
    if not (before.startswith(header) and TAG.search(opener) and (closer := TAG.match(closing))):
        return None
    if not text_opener:
        return Layout(Thinking(opener, closing))
    # Text that comes before a call may have a header of its own.
    remark, shown, _ = turns.reply({}, text=ANSWER).removeprefix(header).partition(ANSWER)
    is_header = shown and closer[0] not in remark and remark.strip() not in ("", opener.strip(), text_opener.strip())
    text_openers = (text_opener, remark.rstrip()) if is_header else (text_opener,)
    bridge, ending = closing.removeprefix(closer[0]), tail.removeprefix(closer[0])
    return Layout(Thinking(opener, closer[0]), text_openers, closer[0], bridge, ending)
