"""Fits a conversation to a template that insists on a user's turn, then an answer, then a user's turn again."""

from dataclasses import replace

from server.text.conversation import Message


def alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, and fills any other gap with a blank turn. Calls and results are not turns."""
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
