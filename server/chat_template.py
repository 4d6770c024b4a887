"""Turns a conversation into a prompt with the model's Jinja template."""

from dataclasses import replace

import jinja2

from config.errors import StartupError
from server.control_tokens import ControlTokens
from server.errors import ApiError
from server.request import Conversation, Message
from server.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self._tokenizer = tokenizer
        self.source = source
        self._control = ControlTokens(tokenizer, source)
        user, assistant, system = Message("user", "u"), Message("assistant", "a"), Message("system", "probe-4e1f")
        self._takes_first_system = self._shows(system, [system, user])
        self._takes_later_system = self._shows(system, [user, assistant, system, user])

    def render(self, conversation: Conversation) -> str:
        """The prompt, with callers' text escaped: it is fit only for `encode`."""
        escape = self._control.escape
        messages = [
            replace(each, content=escape(each.content, each.role == "assistant"), name=escape(each.name))
            for each in self._place_system(conversation.messages)
        ]
        try:
            return self._apply(replace(conversation, messages=messages))
        except Exception as error:  # a template is a program, and refuses by raising anything at all
            raise ApiError(400, f"The model's chat template refused these messages: {error}", "messages") from error

    def encode(self, rendered: str) -> list[int]:
        return self._control.encode(rendered)

    def _apply(self, conversation: Conversation) -> str:
        rendered: str = self._tokenizer.pretrained.apply_chat_template(
            [{"role": message.role, "content": message.content, "name": message.name} for message in conversation.messages],
            chat_template=self.source,
            add_generation_prompt=conversation.add_generation_prompt,
            continue_final_message=conversation.continue_final_message,
            tokenize=False,
        )
        return rendered

    def _shows(self, probe: Message, messages: list[Message]) -> bool:
        try:
            rendered = self._apply(Conversation(messages))
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"The chat template has an error on line {error.lineno}: {error.message} "
                "Supply a working one with --chat-template."
            ) from error
        except Exception:
            return False
        return probe.content in rendered

    def _place_system(self, messages: list[Message]) -> list[Message]:
        """Where the template would refuse or drop a system message, its text joins the neighbouring turn."""
        turns: list[tuple[str, list[Message]]] = []
        moved = False
        for message in messages:
            role, follows_moved = message.role, moved
            leading = not turns or (len(turns) == 1 and turns[0][0] == "system")
            moved = role == "system" and not (self._takes_later_system if turns else self._takes_first_system)
            if moved and not (leading and self._takes_first_system):
                role = "user"
            if (moved or follows_moved) and turns and turns[-1][0] == role:
                turns[-1][1].append(message)
            else:
                turns.append((role, [message]))
        return [Message(role, "\n\n".join(part.content for part in parts), parts[0].name) for role, parts in turns]


def load_chat_template(tokenizer: Tokenizer, override: str | None) -> ChatTemplate | None:
    source = override or tokenizer.pretrained.chat_template
    if isinstance(source, dict):
        source = source.get("default")
    return ChatTemplate(tokenizer, source) if source else None
