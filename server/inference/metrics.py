"""What Prometheus scrapes, under vLLM's names where it has one. A scrape never asks the worker."""

import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from config.logs import log_writer
from server.errors import CLIENT_LEFT, ApiError
from server.worker.link import WorkerLink

_SECONDS = (0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_TOKENS = [digit * 10**power for power in range(6) for digit in (1, 2, 5)]

disable_created_metrics()  # type: ignore[no-untyped-call]


@dataclass
class Account:
    """What one API key has used."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


def added_up(accounts: Iterable[Account]) -> Account:
    """Several accounts as one."""
    total = Account()
    for account in accounts:
        total.requests += account.requests
        total.prompt_tokens += account.prompt_tokens
        total.cached_tokens += account.cached_tokens
        total.completion_tokens += account.completion_tokens
    return total


def merged_families(families: Iterable[Metric]) -> list[Metric]:
    """Makes one family of all those that have one name, which Prometheus requires. Their labels must differ."""
    by_name: dict[str, Metric] = {}
    for family in families:
        merged = by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
        merged.samples += family.samples
    return list(by_name.values())


class Metrics(Collector):
    """One model's metrics: what its requests have counted, and its worker's latest statistics."""

    def __init__(self, model_name: str, link: WorkerLink, caches_prefixes: bool = True) -> None:
        self.registry = CollectorRegistry(auto_describe=False)
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self._embedded_tokens = 0  # among the accounts' prompt tokens
        self._link = link
        self._caches_prefixes = caches_prefixes
        labels = {"model_name": model_name, "engine": "0"}
        self._labels = labels

        def histogram(name: str, text: str, buckets: Sequence[float] = _SECONDS) -> Histogram:
            return Histogram(f"vllm:{name}", text, labels, registry=self.registry, buckets=buckets).labels(**labels)

        self.queue_time = histogram("request_queue_time_seconds", "From a prompt's acceptance to its first step.")
        self.first_token = histogram("time_to_first_token_seconds", "From a request's arrival to its first token.")
        self.between_tokens = histogram("inter_token_latency_seconds", "Between two outputs of one choice.")
        self.per_token = histogram("request_time_per_output_token_seconds", "A choice's mean time for a later token.")
        self.whole_request = histogram("e2e_request_latency_seconds", "From a request's arrival to a choice's end.")
        self.prompt_length = histogram("request_prompt_tokens", "The length of a prompt.", _TOKENS)
        self.reply_length = histogram("request_generation_tokens", "The length of a finished choice.", _TOKENS)
        self._ends = Counter(
            "vllm:request_success", "Choices that have ended.", [*labels, "finished_reason"], registry=self.registry
        )
        for reason in ("stop", "length", "abort", "error"):
            self.count_ends(reason, 0)
        self.registry.register(self)

    def follow(self, link: WorkerLink) -> None:
        """Goes on counting for a model that has been loaded again."""
        link.count_on_from(self._link)
        self._link = link

    def count_ends(self, reason: str, choices: int) -> None:
        self._ends.labels(**self._labels, finished_reason=reason).inc(choices)

    def count_embedding(self, tenant: str, tokens: int) -> None:
        self.accounts[tenant].requests += 1
        self.accounts[tenant].prompt_tokens += tokens
        self._embedded_tokens += tokens
        self.prompt_length.observe(tokens)

    def total(self) -> Account:
        """What all keys have used together."""
        return added_up(self.accounts.values())

    def collect(self) -> Iterator[Metric]:
        yield from self._gauges()
        yield from self._counters()

    def _gauges(self) -> Iterator[Metric]:
        link = self._link
        stats = link.stats
        cache = link.ready.cache
        # An unbounded pool is measured against what it has committed so far.
        blocks = cache["blocks"] or stats.slabs * cache["slab_blocks"]
        state_blocks = cache["state_bytes"] // max(1, cache["block_bytes"])
        for name, text, value in [
            ("vllm:num_requests_running", "Sequences in the running batch.", stats.running),
            ("vllm:num_requests_waiting", "Requests that wait for their turn.", stats.waiting),
            ("vllm:kv_cache_usage_perc", "The share of blocks in use, 0 to 1.", stats.used_blocks / max(1, blocks)),
            ("octavo:kv_cache_used_blocks", "Blocks that live sequences hold.", stats.used_blocks),
            ("octavo:kv_cache_cached_blocks", "Blocks that only the prefix cache holds.", stats.cached_blocks),
            ("octavo:kv_cache_slabs", "Slabs of blocks committed.", stats.slabs),
            ("octavo:kv_cache_state_blocks", "Blocks that one sequence's recurrent state takes.", state_blocks),
            ("octavo:disk_cache_bytes", "What the prefix cache takes on disk.", stats.disk_bytes),
            ("octavo:ready", "1 while /health is 200.", link.healthy),
        ]:
            yield self._family(GaugeMetricFamily, name, text, [({}, value)])
        config = {
            "block_size": str(cache["block_tokens"]),
            "num_gpu_blocks": str(blocks),
            "enable_prefix_caching": str(self._caches_prefixes),
        }
        yield self._family(GaugeMetricFamily, "vllm:cache_config_info", "The size of the pool.", [(config, 1)])

    def _counters(self) -> Iterator[Metric]:
        link = self._link
        stats = link.stats
        total = self.total()
        looked_up = total.prompt_tokens - self._embedded_tokens
        for name, text, value in [
            ("vllm:prompt_tokens", "Tokens of the prompts that were read.", total.prompt_tokens),
            ("vllm:generation_tokens", "Tokens generated.", total.completion_tokens),
            ("vllm:prefix_cache_queries", "Prompt tokens looked up in the prefix cache.", looked_up),
            ("vllm:prefix_cache_hits", "Prompt tokens found in the prefix cache.", total.cached_tokens),
            ("vllm:num_preemptions", "Sequences that gave their blocks up, to be recomputed.", stats.preemptions),
            ("vllm:spec_decode_num_draft_tokens", "Draft tokens checked.", stats.draft_tokens),
            ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted.", stats.accepted_draft_tokens),
            ("octavo:disk_cache_written_blocks", "Blocks written to disk.", stats.disk_written_blocks),
            ("octavo:disk_cache_read_blocks", "Blocks read from disk.", stats.disk_read_blocks),
            ("octavo:worker_restarts", "Times that the worker process was replaced.", link.restarts),
            ("octavo:log_lines_dropped", "Lines that the log lost.", log_writer().dropped + link.dropped_log_lines),
        ]:
            yield self._family(CounterMetricFamily, name, text, [({}, value)])
        launches = [({"path": path}, count) for path, count in stats.attention_launches.items()]
        yield self._family(CounterMetricFamily, "octavo:attention_launches", "Calls of attention, by path.", launches)
        for field in asdict(total):
            values = [({"key": key}, getattr(account, field)) for key, account in self.accounts.items() if key]
            text = f"The {field.replace('_', ' ')} of each API key."
            yield self._family(CounterMetricFamily, f"octavo:key_{field}", text, values)

    def _family(
        self,
        kind: type[GaugeMetricFamily | CounterMetricFamily],
        name: str,
        text: str,
        values: Sequence[tuple[dict[str, str], float]],
    ) -> Metric:
        """One metric with its values, each under the model's labels and its own."""
        own_labels = values[0][0] if values else {}
        family = kind(name, text, labels=[*self._labels, *own_labels])
        for labels, value in values:
            family.add_metric([*self._labels.values(), *labels.values()], value)
        return family


@dataclass(slots=True)
class _Progress:
    """How far one choice has come."""

    first_time: float  # of its first output
    latest_time: float
    tokens: int


class Meter:
    """Counts one request, from its arrival. Tokens count once, however often the worker had to compute them."""

    def __init__(self, metrics: Metrics, tenant: str) -> None:
        self._metrics = metrics
        self._account = metrics.accounts[tenant]
        self._arrived = time.monotonic()
        self._accepted = self._arrived
        self._choices: dict[int, _Progress] = {}

    def accepted(self) -> None:
        """Counts the request, as it is submitted to the worker."""
        self._account.requests += 1
        self._accepted = time.monotonic()

    def prompt_started(self, when: float) -> None:
        """Notes when the worker first took up a prompt."""
        self._metrics.queue_time.observe(max(0.0, when - self._accepted))

    def prompt_read(self, tokens: int, cached: int) -> None:
        """Counts a prompt's tokens, and those of them that came from the cache."""
        self._account.prompt_tokens += tokens
        self._account.cached_tokens += cached
        self._metrics.prompt_length.observe(tokens)

    def made(self, choice: int, tokens: int) -> None:
        """Counts the tokens of one output of a choice."""
        now = time.monotonic()
        self._account.completion_tokens += tokens
        progress = self._choices.get(choice)
        if progress is None:
            self._metrics.first_token.observe(now - self._arrived)
            self._choices[choice] = _Progress(first_time=now, latest_time=now, tokens=tokens)
        else:
            self._metrics.between_tokens.observe(now - progress.latest_time)
            progress.latest_time = now
            progress.tokens += tokens

    def ended(self, choice: int, finish: str) -> None:
        """Counts the end of a choice, unless all its tokens were made by another replica."""
        metrics = self._metrics
        progress = self._choices.get(choice)
        if progress is None:
            return
        metrics.count_ends("length" if finish == "length" else "stop", 1)
        metrics.whole_request.observe(progress.latest_time - self._arrived)
        metrics.reply_length.observe(progress.tokens)
        if progress.tokens > 1:
            metrics.per_token.observe((progress.latest_time - progress.first_time) / (progress.tokens - 1))

    def failed(self, choices: int, error: ApiError) -> None:
        self._metrics.count_ends("abort" if error.status == CLIENT_LEFT else "error", choices)
