"""The `octavo` command. Nothing heavy is imported until the settings have been accepted."""

import argparse
import os
import sys

from config.errors import StartupError
from config.logs import configure_logs
from config.settings import SettingError, add_flags, load_settings, log_ignored_settings
from server.bench.command import add_bench_flags, run_bench
from server.chat_command import add_chat_flags, run_chat


def main() -> int:
    args = _parser().parse_args()
    try:
        if args.command == "chat":
            return run_chat(args, args.url or _local_url())
        if args.command == "bench":
            args.url = args.url or _local_url()
            return run_bench(args)
        settings = load_settings(args)
        configure_logs(settings)
        log_ignored_settings(settings)
        _keep_torch_out()
        if args.command == "plan":
            from server.plan_command import run_plan

            return run_plan(settings, args.json)
        from server.serve_command import run_serve

        return run_serve(settings)
    except (SettingError, StartupError) as error:
        print(f"octavo: {error}", file=sys.stderr)
        return 2 if isinstance(error, SettingError) else 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("octavo", description="An OpenAI-compatible inference server.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    add_flags(commands.add_parser("serve", help="Serve a model from the Hugging Face Hub or a local folder."))
    plan = commands.add_parser("plan", help="Show where the memory would go, without loading weights.")
    plan.add_argument("--json", action="store_true", help="Print the plan as JSON.")
    add_flags(plan)
    add_chat_flags(commands.add_parser("chat", help="Talk to a running server."))
    add_bench_flags(commands.add_parser("bench", help="Measure the speed of a running server."))
    return parser


def _local_url() -> str:
    """Where `octavo serve` would listen, by the variables and `.env`."""
    settings = load_settings(argparse.Namespace(model_argument=None))
    host = "127.0.0.1" if settings.host in ("0.0.0.0", "::") else settings.host
    return f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"


def _keep_torch_out() -> None:
    """transformers imports torch wherever it finds it, which would cost this process seconds and hundreds of MB."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"  # or it says that PyTorch was not found
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the cores belong to the kernels
