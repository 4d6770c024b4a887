"""What `octavo ray` decides without Ray."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from config.errors import SettingError, StartupError
from config.replicas import Resources, Share, check_gpus, check_memory, divide, read_ray_config
from config.settings import Settings
from engine.messages import Stats
from server.api.chat.body import ChatBody
from server.api.completions.body import CompletionBody
from server.api.messages.body import MessagesBody
from server.api.responses.body import ResponsesBody
from server.inference.metrics import Account
from server.inference.reports import MemoryUse, Overview
from server.inference.response_store import ResponseStore, StoredResponse
from server.replicas.affinity import affinity_of
from server.replicas.spreading import Spreader
from tests.e2e.live import clean_environment

GIB = 1 << 30
SYSTEM = {"role": "system", "content": "Be brief. " * 100}
TURNS = [{"role": ("user", "assistant")[place % 2], "content": f"Turn {place}"} for place in range(5)]


BODIES = {"chat": ChatBody, "completions": CompletionBody, "messages": MessagesBody, "responses": ResponsesBody}


def text(protocol="chat", tenant="key-1", store=None, **body):
    found = affinity_of(BODIES[protocol].model_validate(body), tenant, store or ResponseStore(0))
    return found and found.prompt


def test_a_later_turn_extends_the_text_of_an_earlier_one_in_every_protocol():
    first, third = text(messages=[SYSTEM, TURNS[0]]), text(messages=[SYSTEM, *TURNS])
    assert third.startswith(first) and third != first
    assert text("messages", system=SYSTEM["content"], messages=TURNS) == third
    assert text("responses", instructions=SYSTEM["content"], input=TURNS) == third
    store = ResponseStore(GIB)
    store.put("resp_1", StoredResponse(b"", json.dumps(TURNS[:4]).encode()))
    going_on = {"instructions": SYSTEM["content"], "input": TURNS[4:], "previous_response_id": "resp_1"}
    assert text("responses", store=store, **going_on) == third


def test_a_system_prompt_alone_another_key_or_another_salt_is_no_match():
    messages = [SYSTEM, TURNS[0]]
    texts = [text(messages=messages), text(messages=[SYSTEM, TURNS[2]])]
    texts += [text(messages=messages, tenant="key-2"), text(messages=messages, cache_salt="a")]
    assert len({each[0] for each in texts}) == 4


@pytest.mark.parametrize("start", ["word " * 100, list(range(100))])
def test_plain_prompts_match_as_far_as_they_agree(start):
    short, long = text("completions", prompt=start), text("completions", prompt=start + start[::-1])
    assert long.startswith(short) and long != short
    assert text("completions", prompt=start[:1])  # the router divides by the length


def test_a_request_that_will_be_refused_has_no_affinity():
    assert text("responses", input=[]) is None
    assert text("responses", input="Hello", previous_response_id="resp_gone") is None


@pytest.mark.parametrize(
    ("hosts", "replicas", "settings", "share"),
    [
        ([(16, 64)], 4, {}, (4, 16)),
        ([(2, 9)], 3, {}, (1, 3)),
        ([(16, 64), (8, 32)], 3, {}, (4, 16)),
        ([(16, 64)], 4, {"threads": 3, "memory_limit": 2 * GIB}, (3, 2)),
        ([], 4, {"threads": 3, "memory_limit": 2 * GIB}, (3, 2)),
    ],
)
def test_replicas_divide_their_hosts(hosts, replicas, settings, share):
    offers = [Resources(cores, memory * GIB) for cores, memory in hosts]
    assert divide(offers, replicas, Settings(**settings)) == Share(Resources(share[0], share[1] * GIB))


@pytest.mark.parametrize(
    ("hosts", "replicas", "settings", "part", "parts", "room"),
    [
        ([(16, 64, 0)], 2, {}, (8, 32, 0), 1, 2),
        ([(2, 8, 0)], 2, {}, (2, 4, 0), 1, 1),  # a core for each stage, even if they must then compete
        ([(8, 32, 0)] * 2, 2, {}, (8, 32, 0), 1, 2),  # crossing would gain nothing
        ([(8, 32, 0)] * 2, 1, {}, (8, 32, 0), 2, 1),
        ([(8, 32, 0)] * 4, 2, {}, (8, 32, 0), 2, 2),
        ([(8, 32, 0)] * 4, 2, {"threads": 8, "memory_limit": 32 * GIB}, (8, 32, 0), 1, 4),
        ([(8, 32, 0)] * 4, 2, {"threads": 8, "memory_limit": 40 * GIB}, (4, 20, 0), 2, 2),
        ([(64, 64, 0), (2, 8, 0)], 9, {"threads": 4, "memory_limit": 16 * GIB}, (4, 16, 0), 1, 4),
        ([(16, 64, 4)], 2, {"device": "cuda"}, (8, 0, 2), 1, 2),
        ([(16, 64, 1)] * 4, 2, {"device": "cuda"}, (16, 0, 1), 2, 2),
        ([(12, 64, 3)] * 2, 2, {"device": "cuda"}, (8, 0, 2), 1, 2),
        ([(12, 64, 3)] * 2, 3, {"device": "cuda"}, (4, 0, 1), 2, 3),
        ([], 3, {"device": "cuda", "threads": 6}, (6, 0, 2), 1, 0),
    ],
)
def test_two_stages_cross_nodes_only_where_that_gains_room(hosts, replicas, settings, part, parts, room):
    offers = [Resources(cores, memory * GIB, gpus) for cores, memory, gpus in hosts]
    share = divide(offers, replicas, Settings(pipeline_parallel_size=2, **settings))
    assert share == Share(Resources(part[0], part[1] * GIB, part[2]), parts)
    assert share.room_in(offers) == room


def test_a_replicas_stages_on_the_cpu_each_need_another_node():
    big, small = Resources(8, 8 * GIB), Resources(1, GIB)
    assert Share(small, parts=2).room_in([big]) == 0
    assert Share(small, parts=2).room_in([big, small, small]) == 2


def test_every_stage_of_every_replica_needs_a_gpu():
    check_gpus(Resources(8, GIB, gpus=4), replicas=2, stages=2)
    with pytest.raises(StartupError, match=r"each of the 2 replicas needs 2 GPUs of its own.*but Ray finds 3"):
        check_gpus(Resources(8, GIB, gpus=3), replicas=2, stages=2)


@pytest.mark.parametrize(("loads", "expected"), [((0, 0), "ababab"), ((3, 3), "ababab"), ((4, 0), "bbbbab")])
def test_a_burst_evens_the_loads_out_before_any_replica_has_counted_it(loads, expected):
    spreader = Spreader()
    assert "".join(spreader.choose(str(each), dict(zip("ab", loads, strict=True))) for each in range(6)) == expected


def test_a_request_counts_against_its_replica_once_and_idle_replicas_take_turns():
    spreader = Spreader()
    assert [spreader.choose("again", {"a": 0, "b": 1}) for _ in range(3)] == ["a"] * 3
    spreader.sent("again")
    assert spreader.choose("next", {"a": 0, "b": 1}) == "a"
    spreader.sent("next")
    assert spreader.choose("last", {"a": 0, "b": 0}) == "b"


def test_memory_limits_that_do_not_fit_together_are_refused():
    check_memory(Resources(2, 8 * GIB), 2, Resources(1, 4 * GIB))
    with pytest.raises(StartupError, match=r"2 replicas with a memory-limit of 4\.0 GiB"):
        check_memory(Resources(2, 8 * GIB - 1), 2, Resources(1, 4 * GIB))


def test_the_example_config_is_valid_and_flags_take_priority():
    example = str(Path(__file__).parents[3] / "docker/ray.yaml")
    assert read_ray_config(example, None, None).autoscaling_config.max_replicas == 4
    config = read_ray_config(example, "auto", 7)
    scaling = config.autoscaling_config
    assert (config.address, scaling.min_replicas, scaling.max_replicas) == ("auto", 7, 7)


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("api_key: secret", "Invalid api_key in .*settings are flags"),
        ("autoscaling_config: {min_replicas: 3}", "min_replicas, 3, is above max_replicas, 2"),
        ("imbalanced_threshold: -1", "Invalid imbalanced_threshold"),
        ("- secret", "should be a mapping"),
        ("name: a\nb: [secret", "not valid YAML at line 2"),
    ],
)
def test_a_bad_config_is_named_and_not_quoted(tmp_path, content, complaint):
    (path := tmp_path / "ray.yaml").write_text(content)
    with pytest.raises(SettingError, match=complaint) as caught:
        read_ray_config(str(path), None, None)
    assert "secret" not in str(caught.value)


def test_amounts_add_up_and_sizes_do_not():
    def overview(healthy, launches, **amounts):
        sizes = {"block_bytes": 4, "block_tokens": 32, "state_bytes": 0, "slab_blocks": 8}
        return Overview(
            model="m",
            max_model_len=64,
            chat=True,
            generates=True,
            images=False,
            choices=["m"],
            healthy=healthy,
            restarts=1,
            memory=MemoryUse(100, {"weights": 7}),
            cache={"directive": "auto", "reserve_bytes": 1} | sizes | amounts,
            stats=Stats(running=2, attention_launches=launches),
            totals=Account(requests=3),
            warnings=[{"event": "slower_path"}],
        )

    one = overview(False, {"fused": 1}, blocks=10, budget_bytes=None)
    two = overview(True, {"fused": 2, "gather": 1}, blocks=20, budget_bytes=5)
    total = Overview.merged({"a": one, "b": two})
    assert total.cache == one.cache | {"blocks": 30, "budget_bytes": None, "reserve_bytes": 2}
    assert total.stats == Stats(running=4, attention_launches={"fused": 3, "gather": 1})
    assert (total.healthy, total.max_model_len, total.restarts, total.totals.requests) == (True, 64, 2, 6)
    assert total.memory == MemoryUse(200, {"weights": 14})
    assert (total.choices, total.warnings, total.replicas) == (["m"], one.warnings, ["a", "b"])


def test_without_ray_the_command_says_how_to_install_it(tmp_path):
    script = "import sys; sys.modules['ray'] = None; from server.commands.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "ray"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, env=clean_environment())
    assert done.returncode == 1
    assert done.stderr.endswith("install it with: pip install '.[ray]'\n")
