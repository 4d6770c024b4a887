"""Declares each setting once, and reads them from flags, variables and `.env`.

A command calls `add_flags(parser)`, then `load_settings(args)` (exit status 2 on `SettingError`), then
`config.logs.configure_logs(settings)` and `log_ignored_settings(settings)`. Only `load_settings` reads the
environment: `Settings(...)` takes its arguments and the defaults.
"""

import argparse
from typing import Annotated, Any, Literal, Self, cast, get_args

import structlog
from pydantic import BeforeValidator, Field, NonNegativeInt, PrivateAttr, ValidationError
from pydantic_settings import (
    BaseSettings,
    DotEnvSettingsSource,
    EnvSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
)

from config import values

_SIZE = "a size such as 1073741824, 512MiB, 2GB or 1.5g"


class SettingError(Exception):
    """One line that names a setting, its value and what is accepted."""


def _setting(default: object, description: str, accepts: str = "", **limits: Any) -> Any:
    """A setting with a fixed set of choices needs no `accepts`."""
    return Field(default, description=description, json_schema_extra={"accepts": accepts}, **limits)


def _count(default: int | None, description: str, most: int | None = None) -> Any:
    accepts = f"an integer from 1 to {most}" if most else "a positive integer"
    return _setting(default, description, accepts, ge=1, le=most or 2**62)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="OCTAVO_", enable_decoding=False, coerce_numbers_to_str=True, allow_inf_nan=False, frozen=True
    )

    model: str = _setting("HuggingFaceTB/SmolLM2-360M-Instruct", "The model to serve.", "a hub name or a local folder")
    embedding_model: str | None = _setting(
        None, "A model for `/v1/embeddings`, run beside the main one.", "a hub name or a local folder"
    )
    host: str = _setting("127.0.0.1", "The address to listen on.", "a host name or an IP address")
    port: int = _setting(
        8000, "The port to listen on; 0 takes any free one.", "an integer from 0 to 65535", ge=0, le=65535
    )
    served_model_name: str | None = _setting(None, "The model's name in the API. Unset: `model` as given.", "any name")

    api_key: Annotated[tuple[str, ...], BeforeValidator(values.comma_list)] = _setting(
        (), "Closes every route that is not public to callers without one of these keys.", "keys, with commas between"
    )
    api_key_file: str | None = _setting(None, "A file of further keys, such as a Docker secret.", "a path")
    public_metrics: bool = _setting(False, "Opens `/metrics` to callers without a key.", "true or false")
    allowed_origins: Annotated[tuple[str, ...], BeforeValidator(values.comma_list)] = _setting(
        (), "Other origins whose pages may call the server from a browser.", "origins, with commas between, or *"
    )
    trust_remote_code: bool = _setting(False, "Lets a model's own Python code run.", "true or false")

    device: Annotated[Literal["auto", "cpu"], BeforeValidator(values.device)] = _setting(
        "auto", "Where the model runs."
    )
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _setting(
        "auto",
        "The type of the weights and the cache. `auto` follows the checkpoint, but on AVX2 multiplies bfloat16 "
        "matrices as 16-bit integers, which is faster.",
    )
    quantization: Literal["int8", "int4"] | None = _setting(
        None, "Quantizes the weights as they load. Unset: they keep `dtype`.", "int8 or int4"
    )
    kv_cache_dtype: Literal["auto", "int8"] = _setting("auto", "The type of keys and values; `auto` is `dtype`.")
    threads: int | None = _count(
        None, "Compute threads. Unset: the physical cores that the affinity mask and the CPU quota allow.", 1024
    )
    kernels: Literal[
        "auto", "avx512bf16", "avx512vnni", "avx512", "avx2", "neondot", "neon", "portable", "reference"
    ] = _setting("auto", "Forces an instruction set, or the `reference` back end in plain torch.")
    attention: Literal["fused", "gather"] = _setting(
        "fused", "`fused` reads cache blocks in place; `gather` copies them first, and is slower."
    )
    speculative: Annotated[str, BeforeValidator(values.speculative)] = _setting(
        "ngram",
        "Where draft tokens come from: the sequence's own text, nowhere, or a smaller model. Replies stay the same.",
        "ngram, off, or a draft model's hub name or folder",
    )
    speculative_tokens: Literal["auto"] | Annotated[int, Field(ge=1, le=16)] = _setting(
        "auto",
        "Draft tokens for each step; `auto` adapts to each sequence's acceptance and to the batch.",
        "auto, or an integer from 1 to 16",
    )

    max_model_len: int | None = _count(
        None, "The most tokens in a prompt and its reply together. Unset: the model's context."
    )
    max_num_seqs: int = _count(64, "The most sequences that run at once.")
    max_num_batched_tokens: int = _count(512, "The most tokens in one step. Longer prompts are read in chunks.")
    kv_cache_budget: Annotated[Literal["auto", "none"] | NonNegativeInt, BeforeValidator(values.budget)] = _setting(
        "auto",
        "Memory for the KV cache: `auto` takes what the model leaves, and `none` sets no bound.",
        f"auto, none, or {_SIZE}",
    )
    memory_limit: Annotated[NonNegativeInt | None, BeforeValidator(values.size)] = _setting(
        None, "The memory that the whole server plans with, where that is less than what is free.", _SIZE
    )
    # Kept as text: a malformed value is no error, and only the memory plan knows the size that replaces it.
    paged_slab_blocks: str | None = _setting(
        None,
        "Cache blocks committed at a time; 0 means 32. Unset or malformed: derived, at most 256 MiB.",
        "0 or a positive integer",
    )

    # Always the template's text once loaded.
    chat_template: Annotated[str | None, BeforeValidator(values.template_text)] = _setting(
        None, "Replaces the model's chat template.", "a Jinja template or the path of one"
    )
    override_generation_config: Annotated[dict[str, Any], BeforeValidator(values.sampling_defaults)] = _setting(
        {},
        "Sampling defaults that take priority over the model's `generation_config.json`.",
        f"a JSON object with any of {', '.join(values.SAMPLING_KEYS)}",
    )
    sse_keep_alive: float = _setting(
        15, "Seconds of silence after which a stream gets a comment line; 0 sends none.", "a number from 0 up", ge=0
    )

    max_body_bytes: Annotated[int, BeforeValidator(values.size)] = _setting(
        "16MiB", "The largest request body; a larger one gets 413.", f"{_SIZE}, above 0", ge=1
    )
    max_json_depth: int = _count(128, "The deepest nesting in a request body; a deeper one gets 400.")
    max_choices: int = _count(256, "The most that `n` times the number of prompts may be; more gets 400.")
    max_waiting_requests: int = _count(1024, "The most requests that wait for their turn; one more gets 429.")

    slow_client_timeout: float = _setting(
        300, "Seconds that a client may take to send its request, or leave a reply unread.", "a number above 0", gt=0
    )
    stall_timeout: float = _setting(
        120, "Seconds without progress after which a busy worker is replaced.", "a number above 0", gt=0
    )
    shutdown_timeout: float = _setting(
        30, "Seconds that running requests get to finish after SIGTERM or Ctrl-C.", "a number from 0 up", ge=0
    )

    response_store_bytes: Annotated[NonNegativeInt, BeforeValidator(values.size)] = _setting(
        "64MiB", "Memory for stored `/v1/responses`; the least recently used go first, and 0 stores none.", _SIZE
    )

    log_format: Literal["console", "json"] = _setting("console", "The format of the log on standard error.")
    log_level: Literal["debug", "info", "warning", "error"] = _setting("info", "The least severe events to log.")

    _injected_port: str | None = PrivateAttr(None)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return (init_settings,)

    def to_wire(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def from_wire(cls, fields: dict[str, Any]) -> Self:
        return cls(**fields)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"OCTAVO_{name.upper()}"


def accepted(name: str) -> str:
    field = Settings.model_fields[name]
    if accepts := cast(dict[str, str], field.json_schema_extra)["accepts"]:
        return accepts
    *others, last = get_args(field.annotation)
    return f"{', '.join(others)} or {last}" if others else str(last)


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_argument", nargs="?", metavar="MODEL", help="The same as --model.")
    group = parser.add_argument_group(
        "settings", "Each is also a variable and a line in .env: --max-model-len is OCTAVO_MAX_MODEL_LEN."
    )
    for name, field in Settings.model_fields.items():
        default = f" Default: {field.default}." if field.default else ""
        text = f"{field.description} Accepts {accepted(name)}.{default}"
        group.add_argument(flag(name), metavar="VALUE", help=text.replace("`", ""))


def load_settings(args: argparse.Namespace) -> Settings:
    """Takes each setting from the first of its flag, its variable and `.env` that is not empty."""
    flags = _given(vars(args))
    if args.model_argument and flags.setdefault("model", args.model_argument) != args.model_argument:
        raise SettingError(f"The model is given twice: {args.model_argument!r} and --model {flags['model']!r}.")
    variables = _given(EnvSettingsSource(Settings)())
    # Kubernetes sets this in every pod beside a Service named "octavo".
    injected_port = variables.pop("port") if variables.get("port", "").startswith("tcp://") else None
    given = _read_dotenv() | variables | flags
    try:
        settings = Settings(**given)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        origin = flag(name) if name in flags else variable(name) + ("" if name in variables else " in .env")
        raise SettingError(
            f"Invalid {flag(name)[2:]} {given[name]!r} (from {origin}){_reason(error)}. Accepted: {accepted(name)}."
        ) from None
    settings._injected_port = injected_port
    return settings


def log_ignored_settings(settings: Settings) -> None:
    if settings._injected_port is not None:
        port = f"port {settings.port}" if settings.port else "any free port"
        structlog.get_logger().warning(
            "setting_ignored",
            message=f"Ignoring OCTAVO_PORT={settings._injected_port!r}, a Kubernetes service address; using {port}.",
            setting=variable("port"),
            value=settings._injected_port,
            using=settings.port,
        )


def _given(source: dict[str, Any]) -> dict[str, Any]:
    stripped = {name: text.strip() for name in Settings.model_fields if (text := source.get(name))}
    # White space at the ends of a template is part of every prompt.
    return {name: source[name] if name == "chat_template" else text for name, text in stripped.items() if text}


def _read_dotenv() -> dict[str, Any]:
    try:
        return _given(DotEnvSettingsSource(Settings, ".env", "utf-8-sig", dotenv_filtering="only_existing")())
    except (OSError, UnicodeError) as error:
        raise SettingError(f"Cannot read .env: {error}.") from None


def _reason(error: ValidationError) -> str:
    """What the list of accepted values would not tell: a parser's own remark, or the key at fault in an object."""
    problem = error.errors()[0]
    if problem["type"] == "value_error":
        remark = str(problem["ctx"]["error"])
        return f": {remark}" if remark else ""
    name, *keys = problem["loc"]
    if name == "override_generation_config" and keys:
        return f": {keys[0]!r}: {problem['msg'].lower()}"
    return ""
