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
        ("-tp 2 -pp 3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("--pipeline-layers 20,12 --cpu-experts ALL", {"pipeline_layers": (20, 12), "cpu_experts": "all"}),
        ("--cpu-moe m", {"model": "m", "cpu_experts": "all"}),
        ("--n-cpu-moe 12", {"cpu_experts": 12}),
        ("-ncmoe 0", {"cpu_experts": 0}),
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
        ("m --served-model-name a b c", {"model": "m", "served_model_name": "a", "extra_model_names": ("b", "c")}),
        ("--served-model-name=a m", {"model": "m", "served_model_name": "a"}),
        ("--api-key k1 k2 --port 1 m", {"model": "m", "api_key": ("k1", "k2"), "port": 1}),
        ("--api-key k --port 1", {"api_key": ("k",), "port": 1}),
        ("--api-key k -- m", {"model": "m", "api_key": ("k",)}),
        ("--lora-modules a=x b=y", {"lora_modules": ("a=x", "b=y")}),
        ("--served-model-name 'a, b_c' --max-mod 5", {"served_model_name": "a, b_c", "max_model_len": 5}),
    ],
)
def test_what_can_be_honoured_becomes_settings(run, line, settings):
    assert run(line) == (settings, [])


@pytest.mark.parametrize(
    ("line", "as_model", "as_value"),
    [
        ("--served-model-name a m", "m --served-model-name a", "--served-model-name a --extra-model-names m"),
        ("--served-model-name a b c", "c --served-model-name a b", "--served-model-name a --extra-model-names b,c"),
        ("--lora-modules a=x org/m", "org/m --lora-modules a=x", "--lora-modules a=x NAME=org/m"),
        ("--allowed-media-domains a.test m", "m --allowed-media-domains a.test", "--allowed-media-domains a.test,m"),
        ("--api-key hush1 hush/2 --port 1", "MODEL --api-key KEY", "--api-key KEY1,KEY2"),
    ],
)
def test_a_word_that_may_be_the_model_or_a_value_is_refused_with_both_right_lines(run, line, as_model, as_value):
    with pytest.raises(SettingError) as caught:
        run(line)
    assert f"`octavo serve {as_model}`" in str(caught.value)
    assert f"`{as_value}`" in str(caught.value)
    assert "hush" not in str(caught.value)
    run(as_model)
    run(as_value)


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
        ("--data-parallel-size 2", "--data-parallel-size 2: run replicas with `octavo ray`"),
        ("--n-cpu-moe some", "Accepted: auto, none, all, or an integer"),
        ("--pipeline-layers 3,0", "Accepted: positive integers"),
        ("-pp 3 --pipeline-layers 2,2", "there are 3 stages"),
        ("--ssl-keyfile k.pem", "--ssl-keyfile: put a reverse proxy"),
        ("--hf-token hush", "--hf-token: set the variable HF_TOKEN"),
        ("--spec-method eagle3", "'eagle3' of vLLM's --spec-method"),
        ("--speculative-config 7", "must be a JSON object"),
        ("--kv-cache-dtype fp8", "auto or int8"),
        ("--model m --api-key=k hush", "given twice"),
        ("--config nowhere.yaml", "no such file"),
    ],
)
def test_what_cannot_is_refused_by_name_with_what_to_use(run, line, words):
    with pytest.raises(SettingError, match=words) as caught:
        run(line)
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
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
    ("line", "settings"),
    [
        ("api-key: 01234567", {"api_key": ("01234567",)}),
        ("api-key: [0x1f, 1_000, 12:30, yes]", {"api_key": ("0x1f", "1_000", "12:30", "yes")}),
        ("revision: 3.10", {"revision": "3.10"}),
        ("revision: 2026-13-01", {"revision": "2026-13-01"}),
        ("served-model-name: [1.10, no]", {"served_model_name": "1.10", "extra_model_names": ("no",)}),
        ("speculative: off", {"speculative": "off"}),
        ("port: 010\nseed: null", {"port": 10}),
        ("enable-prefix-caching: no\nheadless: false", {"enable_prefix_caching": False}),
        ("no-enable-prefix-caching: true", {"enable_prefix_caching": False}),
        ("lora-modules: [{name: 1.10, path: 007}, 2.0=b]", {"lora_modules": ("1.10=007", "2.0=b")}),
        ("allowed-hosts: [a.example]", {"allowed_hosts": ("a.example",)}),
        (
            "speculative-config: {model: 1.10, num_speculative_tokens: 2}",
            {"speculative": "1.10", "speculative_tokens": 2},
        ),
        ("override-generation-config: {temperature: 0.5}", {"override_generation_config": {"temperature": 0.5}}),
        (
            "default-chat-template-kwargs: {enable_thinking: off, code: 007, day: 2026-01-02, word: 'no'}",
            {
                "default_chat_template_kwargs": {
                    "enable_thinking": False,
                    "code": "007",
                    "day": "2026-01-02",
                    "word": "no",
                }
            },
        ),
    ],
)
def test_a_value_in_a_config_file_means_what_it_would_after_its_flag(run, tmp_path, line, settings):
    (tmp_path / "vllm.yaml").write_text(line)
    assert run("--config vllm.yaml")[0] == settings


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_a_config_file_in_another_encoding_is_refused_with_the_fix(run, tmp_path, encoding):
    (tmp_path / "vllm.yaml").write_bytes("api-key: k".encode(encoding))
    with pytest.raises(SettingError, match="save the file as UTF-8"):
        run("--config vllm.yaml")


def test_a_key_that_yaml_takes_for_a_comment_does_not_leave_the_server_open(run, tmp_path):
    (tmp_path / "vllm.yaml").write_text("api-key: #secret")
    with pytest.raises(SettingError, match="api-key has no value"):
        run("--config vllm.yaml")


@pytest.mark.parametrize(
    "flag", ["--lora-dirr", "--max-lora-rnak", "--kv-cache-budgte", "--log-levle", "--ssl-nonsense", "--no-block-size"]
)
def test_a_flag_that_vllm_does_not_have_is_left_for_the_parser_to_refuse(flag):
    assert from_vllm(["serve", flag, "1"]) == (["serve", flag, "1"], [])


@pytest.mark.parametrize(
    "line", ["ray --config ray.yaml --join m", "plan --json m --misspelt 1", "serve --api-key=k m -h"]
)
def test_octavos_own_words_pass_unchanged(line):
    assert from_vllm(line.split()) == (line.split(), [])
