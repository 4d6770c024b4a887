"""Holds the engine's error in 16 bits to a multiple of transformers' own, both taken from transformers in float32.

How much rounding costs depends on the model, and a small random one may magnify it tenfold. So the bound is not a
number, but follows from what transformers loses on the same tokens when it runs in bfloat16.

A position's error is the root mean square over its likeliest tokens' logprobs. A run's error is the median over
positions, and not the worst: rounding now and then flips a router's choice of expert, on either side and differently on
each processor, and that position is then far off although nothing is wrong.
"""

import functools

import torch

from tests.engine.harness import generate

# For any kernels. Those that lose most round the inputs of matrices to bfloat16 (avx512bf16 and neoni8mm), and come to
# about half of transformers' error, or 0.85 of it in the most sensitive mixture of experts.
MULTIPLE = 1.25
# Where both matrices and attention use 16-bit integers, which come to a tenth of it or less.
INTEGER_MULTIPLE = 0.25
TOP = 20  # logprobs compared at each position


class RoundingCheck:
    """Requests, and transformers' logprobs for them in both precisions, to which several engines can be held."""

    def __init__(self, oracle, requests, for_request=lambda model, fields: model):
        """`oracle` is a bfloat16 checkpoint loaded in float32. `for_request` binds a request's images to a model."""
        plain = {"attn_implementation": "eager", "experts_implementation": "eager"}
        # Loaded anew, since a cast would also round what transformers keeps in float32, such as RoPE's frequencies.
        rounded = type(oracle).from_pretrained(oracle.name_or_path, dtype=torch.bfloat16, **plain).eval()
        self._models = (oracle, rounded)
        self._requests = [(prompt, fields | {"logprobs": TOP, "prompt_logprobs": TOP}) for prompt, fields in requests]
        self._for_request = for_request
        self._expected = functools.cache(self._run_transformers)  # most engines draw the same replies

    def ratios(self, engine):
        """The engine's error over transformers'. Prompts and replies take different kernels, so each has its own."""
        ours, theirs, is_reply = [], [], []
        for request, reply in enumerate(generate(engine, self._requests)):
            assert reply.error is None
            prompt, _ = self._requests[request]
            exact, rounded = self._expected(request, (*prompt, *reply.tokens[:-1]))
            tops = [logprob.top for logprob in [*reply.prompt_logprobs, *reply.logprobs]]
            assert len(tops) == len(exact)
            tokens = torch.tensor([[token for token, _ in top] for top in tops])
            values = torch.tensor([[value for _, value in top] for top in tops])
            assert values.isfinite().all()
            ours.append(_root_mean_square(values - exact.gather(1, tokens)))
            theirs.append(_root_mean_square((rounded - exact).gather(1, tokens)))
            is_reply.append(torch.arange(len(tops)) >= len(reply.prompt_logprobs))
        ours, theirs, is_reply = torch.cat(ours), torch.cat(theirs), torch.cat(is_reply)
        parts = {"prompts": ~is_reply, "replies": is_reply}
        return {name: float(ours[part].median() / theirs[part].median()) for name, part in parts.items()}

    def hold(self, engine, multiple=MULTIPLE):
        ratios = self.ratios(engine)
        assert max(ratios.values()) < multiple, f"{ratios} times the error of transformers in bfloat16"

    def _run_transformers(self, request, tokens):
        """Each position's logprobs in float32, and in bfloat16."""
        _, fields = self._requests[request]
        with torch.no_grad():
            runs = [self._for_request(model, fields)(torch.tensor([tokens]), use_cache=False) for model in self._models]
        return [run.logits[0].float().log_softmax(-1) for run in runs]


def _root_mean_square(differences):
    return differences.square().mean(dim=1).sqrt()
