"""The tags around a model's thinking, and where a prompt leaves the model."""

from dataclasses import dataclass, replace

from server.text.conversation import Conversation

_KNOWN = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|channel>thought", "<channel|>"),
]


@dataclass(frozen=True)
class Thinking:
    opener: str
    closer: str
    opened: bool = False  # by the prompt

    def after(self, prompt: str, conversation: Conversation) -> "Thinking | None":
        """None where the prompt has put the thinking behind it."""
        if conversation.continue_final_message and (begun := conversation.messages[-1].content.strip()):
            opened = begun.startswith(self.opener) and self.closer not in begun
            return replace(self, opened=True) if opened else None
        ending = prompt.rstrip()
        return None if ending.endswith(self.closer) else replace(self, opened=ending.endswith(self.opener))


def find_thinking(*sources: str) -> Thinking | None:
    """The first known tags that the first source mentions, or else the next source."""
    found = (Thinking(*tags) for source in sources for tags in _KNOWN if any(tag in source for tag in tags))
    return next(found, None)
