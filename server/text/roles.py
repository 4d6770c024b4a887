"""Rearranges a conversation for a chat template that takes its roles only in certain orders."""

from dataclasses import dataclass, replace

from server.text.conversation import Message


@dataclass(frozen=True)
class SystemSupport:
    """Where a template renders a system message, rather than refusing or dropping it."""

    first: bool  # at the start of a conversation that ends with a user's turn
    first_before_reply: bool  # also if it ends with the assistant's: some put the text in the last user's message
    later: bool  # after other turns


def place_system(messages: list[Message], support: SystemSupport) -> list[Message]:
    """Joins a system message's text to the neighbouring turn, where the template would refuse or drop it."""
    takes_first = support.first and (support.first_before_reply or messages[-1].role == "user")
    turns: list[Message] = []
    follows_moved = False
    for message in messages:
        role = message.role
        is_taken_here = support.later if turns else takes_first
        moved = role == "system" and not is_taken_here
        is_leading = not turns or (len(turns) == 1 and turns[0].role == "system")
        if moved and not (is_leading and takes_first):
            role = "user"
        if (moved or follows_moved) and turns and turns[-1].role == role:
            turns[-1] = replace(turns[-1], content=f"{turns[-1].content}\n\n{message.content}")
        else:
            turns.append(replace(message, role=role))
        follows_moved = moved
    return turns


def alternating(messages: list[Message]) -> list[Message]:
    """Makes the user and the assistant take turns, starting with the user.

    Neighbours of one role are joined, and any other gap is filled with a blank turn. Calls and results are not turns.
    """
    fitted: list[Message] = []
    due = "user"
    for message in messages:
        if fitted and _is_turn(fitted[-1]) and _is_turn(message) and fitted[-1].role == message.role:
            fitted[-1] = replace(message, content=f"{fitted[-1].content}\n\n{message.content}")
            continue
        if _is_turn(message):
            if message.role != due:
                fitted.append(Message(due, " "))  # some templates refuse a turn with no text at all
            due = "assistant" if message.role == "user" else "user"
        fitted.append(message)
    return fitted


def _is_turn(message: Message) -> bool:
    return message.role in ("user", "assistant") and not message.tool_calls
