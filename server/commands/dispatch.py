"""Parses the command line and runs its command. Nothing heavy is imported until the settings have been accepted."""

import argparse
import re
import sys
from typing import NoReturn

from config.errors import SettingError, StartupError
from config.flags import add_flags, spell_out_switches
from config.loading import read_settings
from config.logs import configure_logs, log_writer
from config.models_file import read_models_file
from config.report import log_changed_settings, log_ignored_settings, log_tensor_parallel, log_unneeded_flags
from config.settings import Settings
from config.version import __version__
from config.vllm_command import UnneededFlag, from_vllm
from server.commands.bench.command import add_bench_flags, run_bench
from server.commands.local_server import add_server_flags, aim_at_server
from server.commands.ray import add_ray_flags, run_ray
from server.startup.transformers_import import prepare_transformers

_WITH_SETTINGS = ("serve", "plan", "ray")
_UNRECOGNIZED = "unrecognized arguments:"
_AMBIGUOUS_WITH_VALUE = re.compile(r"(?<=^ambiguous option: )([^=]*)=.*(?= could match)")


class _Parser(argparse.ArgumentParser):
    """A parser whose errors name only flags, since what follows a misspelt flag may be a key."""

    def error(self, message: str) -> NoReturn:
        if message.startswith(_UNRECOGNIZED):
            words = message.removeprefix(_UNRECOGNIZED).split()
            flags = [word.partition("=")[0] if word.startswith("--") else "..." for word in words]
            message = " ".join([_UNRECOGNIZED, *flags])
        super().error(_AMBIGUOUS_WITH_VALUE.sub(r"\1", message))


def run_command() -> int:
    """Runs the command in `sys.argv`. Returns its exit status: 2 for a bad setting, and 1 for a failed start."""
    words = sys.argv[1:]
    try:
        if words and words[0] in _WITH_SETTINGS:
            respelled = from_vllm(words)
            return _run_with_settings(_parser().parse_args(spell_out_switches(respelled.words)), respelled.unneeded)
        return _run_client(_parser().parse_args(words))
    except (SettingError, StartupError) as error:
        log_writer().write(f"octavo: {error}")  # after the log's last lines, and without waiting for a full pipe
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        return 130


def _run_client(args: argparse.Namespace) -> int:
    """Runs `chat` or `bench`, which call a running server."""
    from server.commands.chat import run_chat

    aim_at_server(args)
    return run_chat(args) if args.command == "chat" else run_bench(args)


def _run_with_settings(args: argparse.Namespace, unneeded: list[UnneededFlag]) -> int:
    """Runs `serve`, `plan` or `ray`."""
    loaded = read_settings(args)
    settings = loaded.settings
    if args.command == "ray":
        _check_settings_for_ray(settings)
    tables = read_models_file(settings) if settings.models else {}
    configure_logs(settings)
    log_ignored_settings(loaded)
    log_unneeded_flags(unneeded)
    log_tensor_parallel(settings)
    # A model's own code may import torch.
    prepare_transformers(with_torch=any(each.trust_remote_code for each in (settings, *tables.values())))
    if args.command == "plan" and tables:
        from server.commands.plan_of_models import run_plan_of_models

        return run_plan_of_models(settings, tables, args.json)
    if args.command == "plan":
        from server.commands.plan import run_plan

        return run_plan(settings, args.json)
    log_changed_settings(loaded)
    if args.command == "ray":
        return run_ray(settings, args)
    from server.commands.serve import run_serve, run_serve_models

    return run_serve_models(settings, tables) if tables else run_serve(settings)


def _check_settings_for_ray(settings: Settings) -> None:
    if settings.models:
        raise SettingError("`octavo ray` serves one model, so models must be unset. Deploy each under its own name.")
    if settings.data_dir:
        raise SettingError(
            "`octavo ray` keeps nothing on disk, since its replicas come and go on any host, so data-dir must be "
            "unset. Use `octavo serve` for files, batches and the disk cache."
        )


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("octavo", description="An OpenAI-compatible inference server.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    add_flags(commands.add_parser("serve", help="Serve a model from the Hugging Face Hub or a local folder."))
    plan = commands.add_parser("plan", help="Show where the memory would go, without loading weights.")
    plan.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    add_flags(plan)
    ray = commands.add_parser("ray", help="Serve many replicas behind one endpoint, on Ray Serve.")
    add_ray_flags(ray)
    add_flags(ray)
    _add_chat_flags(commands.add_parser("chat", help="Talk to a running server."))
    add_bench_flags(commands.add_parser("bench", help="Measure the speed of a running server."))
    return parser


def _add_chat_flags(parser: argparse.ArgumentParser) -> None:
    add_server_flags(parser)
    parser.add_argument("--system-prompt", metavar="TEXT", help="Starts the conversation.")
    parser.add_argument("--temperature", type=float, help="Default: the server's.")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="For each reply. Default: the server's.")
    parser.add_argument("-q", "--quick", metavar="TEXT", help="Sends one message and exits; - reads it from the input.")
