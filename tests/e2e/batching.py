"""Batches through OpenAI's SDK."""

import json

from tests.e2e.live import wait_until

TEXT = "/v1/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def jsonl(bodies, url=TEXT):
    lines = ({"custom_id": f"r{n}", "method": "POST", "url": url, "body": body} for n, body in enumerate(bodies))
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


def start_batch(client, content, url=TEXT, **more):
    file = client.files.create(file=("in.jsonl", content), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h", **more)


def ended(client, batch):
    return wait_until(lambda: (now := client.batches.retrieve(batch.id)).status in ENDED and now, "the batch's end")


def lines_of(client, file_id):
    return [json.loads(line) for line in client.files.content(file_id).content.split(b"\n")[:-1]] if file_id else []


def results_of(client, batch):
    """The lines of its output file, and those of its error file."""
    return lines_of(client, batch.output_file_id), lines_of(client, batch.error_file_id)


def finished(client, response):
    def poll():
        return (now := client.responses.retrieve(response.id)).status not in ("queued", "in_progress") and now

    return wait_until(poll, "the response")
