"""Checks an internal request against the model and the limits, and makes it ready for the worker, which trusts it."""

import hashlib
import json
import random
import secrets
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from config.settings import Settings
from engine.messages import Caller
from engine.models.vision.tower import ImageSupport
from engine.sampling import Sampling
from engine.token_lists import TokenBias, TokenSet
from server.background import in_thread
from server.errors import ApiError
from server.inference.choice import PreparedPrompt
from server.inference.generation import Generation
from server.inference.images.placing import locate
from server.inference.images.reader import ImageReader, Picture
from server.inference.metrics import Meter, Metrics
from server.inference.model_defaults import ModelDefaults
from server.inference.prompts import PromptReader
from server.inference.queue_limit import QueueLimit
from server.inference.request import GenerationRequest, Prompt
from server.inference.token_rules import bad_word_tokens, thinking_budget
from server.text.chat_template import ChatTemplate
from server.text.conversation import Conversation
from server.text.enforcement import Enforcement, enforce
from server.text.grammar_check import GrammarChecker
from server.text.reply_plan import ReplyPlan
from server.text.tokenizer import Tokenizer
from server.worker.link import WorkerLink

_COLDEST = 1e-5  # dividing logits by less could overflow, and the result is greedy anyway


def _cache_scope(owner: str, salt: str) -> bytes:
    """JSON keeps the two apart, so that no salt can spell another key's scope."""
    return hashlib.sha256(json.dumps([owner, salt]).encode()).digest()


class Service:
    def __init__(
        self,
        settings: Settings,
        vocab_size: int,
        tokenizer: Tokenizer,
        template: ChatTemplate | None,
        defaults: ModelDefaults | None,
        link: WorkerLink,
        images: ImageSupport | None = None,
        adapters: Sequence[str] = (),
        base_name: str | None = None,
        metrics: Metrics | None = None,
    ) -> None:
        """A model without `defaults` only embeds or reranks. With `base_name`, the model is the first adapter.

        `metrics` are those of the model's earlier loads, if it has had any.
        """
        self.settings = settings
        self.link = link
        self.model_names = settings.model_names
        self.model_name = self.model_names[0]
        self._adapters = {name: place for place, name in enumerate(adapters)}
        self._adapters |= dict.fromkeys(self.model_names, 0 if base_name else -1)
        self.base_name = base_name or self.model_name
        self.adapter_names = [name for name in adapters if name not in self.model_names]
        self.metrics = metrics or Metrics(self.model_name, link, settings.enable_prefix_caching)
        self.max_model_len = link.ready.max_model_len
        self.started = int(time.time())
        self._vocab_size = vocab_size
        self.tokenizer = tokenizer
        self.template = template
        self._defaults, self.generates = defaults, defaults is not None
        self._checker = GrammarChecker(tokenizer.vocabulary)
        variables = settings.default_chat_template_kwargs
        self._prompts = PromptReader(tokenizer, template, variables, self.model_name, self.max_model_len)
        images = images or ImageSupport(refusal=f"{self.model_name} reads only text.")
        self.reads_images = images.tower is not None
        self._vision = images.spec
        self._images = ImageReader(settings, tokenizer, images)
        self._seeds = random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        self._owners = settings.owners  # a replica has only labels
        self.queue = QueueLimit(settings, link)

    def close(self) -> None:
        """For a server that goes on without this model."""
        self._checker.close()

    def check_model(self, name: str | None) -> None:
        if name and name not in self._adapters:
            served = ", ".join(map(repr, [self.model_name, *self.adapter_names]))
            message = f"The model {name[:200]!r} does not exist. This server serves {served}."
            raise ApiError(404, message, "model", "model_not_found")

    async def prepare(self, request: GenerationRequest, tenant: str = "", background: bool = False) -> Generation:
        """Raises every refusal there can be. The generation has not been started."""
        meter = Meter(self.metrics, tenant)
        self.check_model(request.model)
        self.link.check_open()
        if (defaults := self._defaults) is None:
            raise ApiError(
                400, f"{self.model_name} is an embedding or reranking model, and generates no text.", "model"
            )
        if defaults.stop and not request.ignore_eos:
            request = replace(request, stop=(*request.stop, *defaults.stop))
        if request.n * len(request.prompts) > (most := self.settings.max_choices):
            message = f"'n' times the number of prompts may be at most {most} (max-choices)."
            raise ApiError(400, message, "n" if request.n > 1 else request.prompt_param)
        async with self.queue.place(tenant, len(request.prompts), background):
            salt = request.cache_salt if self.settings.enable_prefix_caching else secrets.token_hex()
            request, pictures = await self._with_pictures(request, tenant)
            prepared, plan, scope = await in_thread(
                lambda: (
                    *self._prepare_prompts(request, defaults, pictures),
                    _cache_scope(self._owners.get(tenant, tenant), salt),
                )
            )
            if enforcement := await self._enforcement(request, plan):
                for each in prepared:
                    each.sampling, each.enforcement = replace(each.sampling, grammar=enforcement.grammar), enforcement
        caller = Caller(tenant, request.priority, scope, background)
        name = request.model if request.model in self.adapter_names else None
        return Generation(request, name or self.model_name, prepared, self.tokenizer, self.link, caller, meter)

    async def tokenize(self, prompt: Prompt, param: str, tenant: str, add_special_tokens: bool = False) -> list[int]:
        """The ids that generating from this prompt would start with, whether or not they fit the context."""
        request = GenerationRequest(
            model=None,
            prompts=[prompt],
            prompt_param=param,
            sampling={},
            max_tokens=0,
            add_special_tokens=add_special_tokens,
        )
        request, pictures = await self._with_pictures(request, tenant)
        return (await in_thread(self._prompts.read, request.prompts[0], request, pictures)).tokens

    async def _with_pictures(
        self, request: GenerationRequest, tenant: str
    ) -> tuple[GenerationRequest, dict[int, Picture]]:
        if not (isinstance(prompt := request.prompts[0], Conversation) and prompt.images):
            return request, {}
        conversation, pictures = await self._images.read(prompt, tenant)
        return replace(request, prompts=[conversation]), pictures

    async def _enforcement(self, request: GenerationRequest, plan: ReplyPlan | None) -> Enforcement | None:
        if plan:
            return await plan.enforcement(self.tokenizer, self._checker)
        return await enforce(self.tokenizer, self._checker, request.output_format) if request.output_format else None

    def _prepare_prompts(
        self, request: GenerationRequest, defaults: ModelDefaults, pictures: dict[int, Picture]
    ) -> tuple[list[PreparedPrompt], ReplyPlan | None]:
        """Without their grammar. The plan is a conversation's, which is always its request's only prompt."""
        self._check_ids(request.logit_bias, "logit_bias")
        self._check_ids(request.stop_token_ids, "stop_token_ids")
        self._check_ids(request.allowed_token_ids, "allowed_token_ids")
        values: dict[str, Any] = defaults.sampling | request.sampling
        if not 0 < values["top_k"] < self._vocab_size:
            values["top_k"] = 0
        if values["temperature"] < _COLDEST or values["top_p"] * self._vocab_size < 1:
            values |= {"temperature": 0.0, "top_p": 1.0}
        wanted, min_tokens = request.max_tokens, request.min_tokens or 0
        if wanted is None:
            wanted = defaults.max_tokens or request.default_max_tokens or self.max_model_len
            wanted = max(wanted, min_tokens)
        if min_tokens > wanted:
            raise ApiError(400, f"'min_tokens' may be at most the limit on tokens, {wanted}.", "min_tokens")
        infill = self._prompts.infill
        eos_ids = defaults.eos_ids | (infill.end_ids if infill and request.suffix else frozenset())
        stop_token_ids = TokenSet.of(request.stop_token_ids | (frozenset() if request.ignore_eos else eos_ids))
        logit_bias = TokenBias.of(request.logit_bias)
        allowed = TokenSet.of(request.allowed_token_ids) if request.allowed_token_ids else None
        bad_words = bad_word_tokens(self.tokenizer, request.bad_words)

        prepared, plan, adapter = [], None, self._adapters[request.model or self.model_name]
        for prompt in request.prompts:
            tokens, plan, is_truncated, shown = self._prompts.read(prompt, request, pictures)
            if not tokens:
                raise ApiError(400, "The prompt is empty.", request.prompt_param)
            if len(tokens) + min(wanted, 1) > self.max_model_len:
                raise self._prompts.too_long(str(len(tokens)), request)
            self._check_ids(tokens, request.prompt_param)
            max_tokens = min(wanted, self.max_model_len - len(tokens))
            sampling = Sampling(
                max_tokens=max_tokens,
                min_tokens=min(min_tokens, max_tokens),
                seed=self._seeds.getrandbits(64) if request.seed is None else request.seed % 2**64,
                n=request.n,
                logit_bias=logit_bias,
                stop_token_ids=stop_token_ids,
                logprobs=request.logprobs,
                prompt_logprobs=request.prompt_logprobs,
                prompt_ranks=request.prompt_ranks,
                allowed_token_ids=allowed,
                bad_words=bad_words,
                thinking_budget=thinking_budget(self.tokenizer, self.template, plan, tokens, request),
                model_rules=defaults.rules_for(request),
                **values,
            )
            reading = (plan.syntax(), plan.custom_tools) if plan else (None, frozenset[str]())
            images = locate(tokens, shown, self._vision, request.prompt_param) if shown and self._vision else ()
            prepared.append(PreparedPrompt(tokens, sampling, *reading, is_truncated, adapter, images))
        return prepared, plan

    def _check_ids(self, ids: Collection[int], param: str) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            wrong = min(ids) if min(ids) < 0 else max(ids)
            message = f"{param!r} holds the token id {wrong}, but this model's run from 0 to {self._vocab_size - 1}."
            raise ApiError(400, message, param)
