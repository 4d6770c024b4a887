import shlex

import pytest

from config.errors import SettingError
from config.settings import Settings
from config.vllm_command import from_vllm


@pytest.fixture
def run(load):
    """The settings that differ from their defaults, and the flags that were not needed."""

    def run(line):
        words, unneeded = from_vllm(["serve", *shlex.split(line)])
        settings, defaults = load(*words[1:]), Settings()
        return {name: value for name, value in settings if value != getattr(defaults, name)}, [
            name for name, _ in unneeded
        ]

    return run


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("m --dtype half --max_model_len=4k", {"model": "m", "dtype": "float16", "max_model_len": 4000}),
        ("--max-model-len 1.5K --max-num-batched-tokens 2k", {"max_model_len": 1536, "max_num_batched_tokens": 2000}),
        ("--max-model-len -1 --enable-prefix-caching m --log-level DEBUG", {"model": "m", "log_level": "debug"}),
        ("--gpu-memory-utilization 0.5 --seed 0", {"gpu_memory_utilization": 0.5, "seed": 0}),
        (
            "--kv-cache-memory-bytes 1G --no-enable-prefix-caching",
            {"kv_cache_budget": 2**30, "enable_prefix_caching": False},
        ),
        (
            """--speculative-config '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""",
            {"speculative": "mtp", "speculative_tokens": 2},
        ),
        ("""-sc '{"model": "small"}' -q int8""", {"speculative": "small", "quantization": "int8"}),
        ("m --api-key k1 k2 --port 1", {"model": "m", "api_key": ("k1", "k2"), "port": 1}),
        ("m --served-model-name a b,c", {"model": "m", "served_model_name": "a", "extra_model_names": ("b,c",)}),
        ("--served-model-name a b --model m", {"model": "m", "served_model_name": "a", "extra_model_names": ("b",)}),
        ("--served-model-name a b c", {"served_model_name": "a", "extra_model_names": ("b", "c")}),
        ("--served-model-name a m", {"model": "m", "served_model_name": "a"}),
        ("--served-model-name 'a, b_c' --max-mod 5", {"served_model_name": "a, b_c", "max_model_len": 5}),
    ],
)
def test_what_can_be_honoured_becomes_settings(run, line, settings):
    assert run(line) == (settings, [])


def test_a_flag_that_is_not_needed_takes_its_own_value_and_no_other_word(run):
    line = (
        "-tp 1 --tool-call-parser hermes -O3 --quantization awq_marlin --limit-mm-per-prompt.video 0 --enforce_eager m"
    )
    assert run(line) == (
        {"model": "m"},
        [
            "--tensor-parallel-size 1",
            "--tool-call-parser",
            "--optimization-level",
            "--quantization awq_marlin",
            "--limit-mm-per-prompt.video",
            "--enforce-eager",
        ],
    )


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--tensor-parallel-size 2", "--tensor-parallel-size 2: run replicas with `octavo ray`"),
        ("--ssl-keyfile k.pem", "--ssl-keyfile: put a reverse proxy"),
        ("--hf-token hush", "--hf-token: set the variable HF_TOKEN"),
        ("--spec-method eagle3", "'eagle3' of vLLM's --spec-method"),
        ("--speculative-config 7", "must be a JSON object"),
        ("--kv-cache-dtype fp8", "auto or int8"),
        ("--config nowhere.yaml", "no such file"),
    ],
)
def test_what_cannot_is_refused_by_name_with_what_to_use(run, line, words):
    with pytest.raises(SettingError, match=words) as caught:
        run(line)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_gives_way_to_the_command_line(run, tmp_path, encoding):
    lines = [
        "model: m",
        "",
        "port: 1",
        "max_model_len: 4k",
        "served-model-name: [a, b]",
        "trust-remote-code: true",
        "enforce-eager: true",
    ]
    (tmp_path / "vllm.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    expected = {
        "port": 2,
        "max_model_len": 4000,
        "served_model_name": "a",
        "extra_model_names": ("b",),
        "trust_remote_code": True,
    }
    assert run("--config vllm.yaml --port 2") == (expected | {"model": "m"}, ["--enforce-eager"])
    assert run("other --config vllm.yaml --port 2")[0] == expected | {"model": "other"}


@pytest.mark.parametrize(
    "line", ["ray --config ray.yaml --join m", "plan --json m --misspelt 1", "serve --api-key=k m -h"]
)
def test_octavos_own_words_pass_unchanged(line):
    assert from_vllm(line.split()) == (line.split(), [])
