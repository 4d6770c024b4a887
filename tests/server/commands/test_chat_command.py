import os
import pty
import socket
import subprocess
from pathlib import Path

import pytest

from tests.e2e.live import OCTAVO, PATIENCE, clean_environment
from tests.server.scripted import ScriptedServer


@pytest.fixture(scope="module")
def scripted(byte_level):
    with ScriptedServer(byte_level) as server:
        yield server


def chat(*flags, env=None, **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command, folder = [*OCTAVO, "chat", *flags], Path(__file__).parent
    return subprocess.run(command, env=clean_environment(env), cwd=folder, text=True, timeout=PATIENCE, **streams)


def test_piped_lines_are_turns_of_one_conversation_and_the_output_holds_only_replies(scripted):
    scripted.will_say("<think>Hmm.</think>One.")
    scripted.will_say("Two 🦜", "length")
    result = chat("--system-prompt", "Count.", input="a\n\nb\n", env={"OCTAVO_PORT": scripted.url.rpartition(":")[2]})
    assert (result.returncode, result.stdout) == (0, "One.\nTwo 🦜\n")
    assert result.stderr == "Hmm.\n[The reply was cut off at the token limit.]\n"
    assert scripted.prompts[-1].split("<|im_end|>") == [
        "[system]Count.",
        "[user]a",
        "[assistant]One.",
        "[user]b",
        "[assistant]",
    ]


def test_a_whole_input_can_be_one_message_and_a_failure_in_its_reply_is_reported(scripted):
    scripted.will_say("Half a", None)
    result = chat("--url", f"{scripted.url}/v1", "-q", "-", input="a\nb")
    assert (result.returncode, result.stdout, result.stderr) == (1, "Half a\n", "octavo: Out of memory.\n")
    assert scripted.prompts[-1] == "[user]a\nb<|im_end|>[assistant]"


def test_a_unicode_line_separator_does_not_end_an_event(scripted):
    scripted.will_say("One\u2028two\x85.")
    assert chat("--url", scripted.url, "-q", "a").stdout == "One\u2028two\x85.\n"


def test_at_a_terminal_a_failed_turn_is_forgotten_and_the_model_cannot_send_escapes(scripted):
    for reply in [("One.",), ("Two\x1b[2J.",), ("", None), ("Four.",)]:
        scripted.will_say(*reply)
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs) as device:
        terminal.write(b"a\n/clear\nb\nc\nd\n/exit\n")
        result = chat("--url", scripted.url, stdin=device, stdout=device, env={"TERM": "dumb"})
        shown = b""
        while b"Four." not in shown and result.returncode == 0:
            shown += os.read(ours, 4096)
    assert b"Two[2J." in shown
    assert "octavo: Out of memory.\n" in result.stderr
    assert scripted.prompts[-1] == "[user]b<|im_end|>[assistant]Two\x1b[2J.<|im_end|>[user]d<|im_end|>[assistant]"


def test_a_port_is_enough_and_help_and_a_mistyped_command_do_not_reach_the_model(scripted):
    scripted.will_say("One.")
    ours, theirs = pty.openpty()
    with open(ours, "r+b", buffering=0) as terminal, open(theirs) as device:
        terminal.write(b"/help\n/clera\n//help\n/exit\n")
        result = chat("--port", scripted.url.rpartition(":")[2], stdin=device, env={"TERM": "dumb"})
    assert "/clear   starts" in result.stderr and "/clera is no command" in result.stderr
    assert scripted.prompts[-1] == "[user]/help<|im_end|>[assistant]"
    assert (chat("--port", "x").returncode, chat("--port", "1", "--url", scripted.url).returncode) == (2, 2)


def test_without_a_server_one_line_says_so():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))  # bound and not listening, so that nobody else can answer
        url = f"http://127.0.0.1:{unused.getsockname()[1]}"
        result = chat("--url", url, input="hi\n")
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert f"No server answers at {url}" in line
    assert "octavo serve" in line
    assert "Connection refused" in line
