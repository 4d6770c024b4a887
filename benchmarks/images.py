"""Time to the first token for one new image, with SmolVLM: Octavo and llama.cpp over HTTP, and transformers, in turns.

    python -m benchmarks.images [--llama-cpp "llama-server -m MODEL.gguf --mmproj MMPROJ.gguf"]

It then measures the gaps in a stream while Octavo reads one more.
"""

import argparse
import base64
import io
import shlex
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.contenders import HttpServer

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTION = "What is in this picture?"
_ROUNDS = 3
_rng = np.random.default_rng(0)


def new_photo() -> bytes:
    """A JPEG of smooth noise, which no cache holds."""
    coarse = Image.fromarray(_rng.integers(0, 256, (24, 32, 3), np.uint8))
    data = io.BytesIO()
    coarse.resize((1024, 768), Image.Resampling.BICUBIC).save(data, "JPEG")
    return data.getvalue()


def ask(server: HttpServer, photo: bytes) -> int:
    """Asks for one token about the photo, and returns the number of tokens in the prompt."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(photo).decode()}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": _QUESTION}]}]
    return int(server.post("/v1/chat/completions", {"messages": messages, "max_tokens": 1})["usage"]["prompt_tokens"])


def with_transformers(dtype: torch.dtype) -> Callable[[bytes], int]:
    """Loads the model in transformers, and returns a function that does there what `ask` does."""
    library: Any = transformers
    tokenizer = library.AutoTokenizer.from_pretrained(_MODEL)
    images = library.Idefics3ImageProcessorPil.from_pretrained(_MODEL)
    processor = library.Idefics3Processor(images, tokenizer, image_seq_len=64, chat_template=tokenizer.chat_template)
    model = library.AutoModelForImageTextToText.from_pretrained(_MODEL, dtype=dtype)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": _QUESTION}]}]

    def first_token(photo: bytes) -> int:
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        inputs = processor(text=text, images=[Image.open(io.BytesIO(photo))], return_tensors="pt")
        model.generate(**inputs, max_new_tokens=1)
        return len(inputs["input_ids"][0])

    return first_token


def print_gaps(server: HttpServer) -> None:
    gaps = server.gaps_beside(partial(ask, server, new_photo()))
    beside = f"Beside an image it is {gaps.beside:.0f} ms, and {gaps.worst:.0f} ms at worst."
    print(f"A stream's gap is {gaps.alone:.0f} ms alone. {beside}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--llama-cpp", metavar="COMMAND", help="Starts its server, without --host and --port.")
    parser.add_argument("--peer-dtype", default="float32", help="For transformers. bfloat16 is slow on AVX2.")
    args = parser.parse_args()
    servers = [HttpServer("Octavo", [sys.executable, "-m", "server", "serve", _MODEL, "--speculative", "off"])]
    if args.llama_cpp:
        servers.append(HttpServer("llama.cpp", shlex.split(args.llama_cpp)))
    try:
        for server in servers:
            server.start(warm=False)  # llama.cpp then takes no token ids, and the median drops a cold round
        calls: dict[str, Callable[[bytes], int]] = {server.name: partial(ask, server) for server in servers}
        calls["transformers"] = with_transformers(getattr(torch, args.peer_dtype))
        seconds = {name: list[float]() for name in calls}
        tokens = {}
        for photo in (new_photo() for _ in range(_ROUNDS)):
            for name, call in calls.items():
                started = time.perf_counter()
                tokens[name] = call(photo)
                seconds[name].append(time.perf_counter() - started)
        for name, own in seconds.items():
            middle = statistics.median(own)
            ratio = middle / statistics.median(seconds["Octavo"])
            print(f"{name:14}{tokens[name]:5} tokens {middle:6.1f} s, {ratio:.2f} times Octavo's", flush=True)
        print_gaps(servers[0])
    finally:
        for server in servers:
            server.stop()


if __name__ == "__main__":
    main()
