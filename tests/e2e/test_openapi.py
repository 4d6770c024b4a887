"""/openapi.json: real replies are held to it, and Schemathesis makes requests from it."""

from collections import Counter

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from server.api.openapi_document import OPERATIONS
from tests.e2e.documented import check, streamed, whole
from tests.e2e.live import EMBEDDING_MODEL, PATIENCE, RERANKER_MODEL, LiveServer
from tests.server.scripted import TEMPLATE

EXAMPLES = 10  # for each operation, of valid requests and of invalid ones
HI = [{"role": "user", "content": "hi"}]
SOUND = {
    "create_chat_completion": {"messages": HI},
    "create_completion": {"prompt": "hi"},
    "create_response": {"input": "hi"},
    "compact_response": {"input": "hi", "max_output_tokens": 8},
    "count_input_tokens": {"input": "hi"},
    "create_message": {"messages": HI},
    "count_tokens": {"messages": HI},
    "create_embeddings": {"input": "hi"},
    "rerank": {"query": "hi", "documents": ["ho"]},
    "score": {"text_1": "hi", "text_2": "ho"},
    "tokenize": {"messages": HI},
    "detokenize": {"tokens": [5]},
    "create_file": {"file": b"{}", "purpose": "batch"},
}


@pytest.fixture(scope="module")
def fuzzed(tiny, tmp_path_factory):
    flags = ["--chat-template", TEMPLATE, "--max-model-len", 256, "--max-choices", 4]
    flags += ["--embedding-model", EMBEDDING_MODEL, "--override-generation-config", '{"max_new_tokens": 8}']
    flags += ["--reranker-model", RERANKER_MODEL, "--data-dir", tmp_path_factory.mktemp("data")]
    with LiveServer(tiny, flags) as server:
        server.schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        upload = server.openai.files.create(file=b"{}", purpose="batch")
        SOUND["create_batch"] = {"input_file_id": upload.id, "endpoint": "/v1/completions"}
        yield server


def test_the_document_is_valid_lists_every_operation_and_promises_no_422(fuzzed):
    fuzzed.schema.validate()
    entries = [entry for methods in fuzzed.schema.raw_schema["paths"].values() for entry in methods.values()]
    assert {entry["operationId"] for entry in entries} == OPERATIONS.keys()
    assert not any("422" in entry["responses"] for entry in entries)
    assert fuzzed.http.get("/docs").status_code == fuzzed.http.get("/redoc").status_code == 404


@pytest.mark.parametrize("name", OPERATIONS)
def test_generated_requests_get_documented_replies_and_never_a_5xx(fuzzed, name):
    operation, statuses = fuzzed.schema.find_operation_by_id(name), Counter()
    modes = list(GenerationMode) if OPERATIONS[name].body else [GenerationMode.POSITIVE]
    media_type = OPERATIONS[name].body_type

    def send(case):
        response = case.call(base_url=fuzzed.url, timeout=PATIENCE, proxies={"http": ""})
        statuses[response.status_code] += 1
        checks = [not_a_server_error, status_code_conformance, content_type_conformance]
        if "event-stream" in response.headers["content-type"][0]:
            assert b'"server_error"' not in response.content and b'"api_error"' not in response.content
        else:
            checks.append(response_schema_conformance)
        case.validate_response(response, checks=checks)

    if name in SOUND:
        send(operation.Case(body=SOUND[name], media_type=media_type))
    for mode in modes:

        @seed(0)
        @settings(
            max_examples=EXAMPLES,
            database=None,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(operation.as_strategy(generation_mode=mode))
        def explore(case):
            send(case)
            # A body that is random throughout rarely gets past its first check, so each field is also tried alone.
            if isinstance(case.body, dict):
                for field in sorted(case.body.keys() & OPERATIONS[name].body.model_fields.keys()):
                    send(operation.Case(body=SOUND[name] | {field: case.body[field]}, media_type=media_type))

        explore()
    assert statuses[404 if "{" in operation.path else 200], statuses
    assert fuzzed.post("/v1/completions", prompt=[5], max_tokens=1)["usage"]["completion_tokens"] == 1
    assert not [event for event in fuzzed.events() if event["level"] == "error"]


@pytest.mark.parametrize(
    ("name", "path"),
    [("list_models", "/v1/models"), ("cache_stats", "/v1/cache/stats"), ("tokenizer_info", "/tokenizer_info")],
)
def test_a_small_reply_has_no_undocumented_field(fuzzed, name, path):
    check(name, fuzzed.http.get(path).json())


@pytest.mark.parametrize("read", [whole, streamed])
def test_completions_with_logprobs_have_no_undocumented_field(fuzzed, read):
    usage = {"max_tokens": 2, "stream_options": {"include_usage": True}}
    assert read(fuzzed, "create_completion", "/v1/completions", prompt="a b", echo=True, logprobs=1, **usage)
    chat = {"messages": HI, "logprobs": True, "top_logprobs": 1}
    assert read(fuzzed, "create_chat_completion", "/v1/chat/completions", **chat, **usage)
