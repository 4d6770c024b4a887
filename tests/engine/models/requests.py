"""Requests that the tests of quantized models share."""

PROMPT = [(7 * i) % 200 for i in range(70)]
REQUESTS = [
    (PROMPT[:length], {"max_tokens": 40, "logprobs": 1, "temperature": length % 2, "logit_bias": {7: 5, 14: 5}})
    for length in (1, 30, 65, 70)
]
