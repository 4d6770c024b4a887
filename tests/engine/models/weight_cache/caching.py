"""What the weight cache's tests share."""

from structlog.testing import capture_logs

from tests.engine.harness import generate, make_engine

REQUEST = (list(range(3, 43)), {"max_tokens": 4, "logprobs": 3, "temperature": 1.0, "seed": 1})


def answer(engine, **fields):
    prompt, usual = REQUEST
    [reply] = generate(engine, [(prompt, usual | fields)])
    assert reply.finish == "length" and len(reply.logprobs) == 4
    return reply


def start(model, cache, **settings):
    """Returns an engine with this weight cache, and what its start has logged of that."""
    with capture_logs() as logs:
        engine = make_engine(model, weight_cache=str(cache), **{"threads": 1} | settings)
    return engine, [event for event in logs if event["event"].startswith("weight_cache")]


def written_bytes(events):
    ready = [event for event in events if event["event"] == "weight_cache_ready"]
    assert ready, events
    return sum(event["written_bytes"] for event in ready)


def model_folders(cache):
    return sorted(cache.glob("weights-v*"))


def cached_files(cache):
    """The bytes of each file of the only model in the cache, by name."""
    [folder] = model_folders(cache)
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def flip_byte(path, offset):
    with path.open("r+b") as file:
        file.seek(offset, 0 if offset >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 0x40]))


def event_of(events, name):
    [event] = [event for event in events if event["event"] == name]
    return event
