"""What /metrics reports to Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

_SECONDS = [scale * 10.0**power for power in range(-3, 2) for scale in (1, 2, 5)]


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._load = [
            Gauge(f"ortops_{name}", text, registry=registry)
            for name, text in (
                ("requests_running", "Sequences in the running batch."),
                ("requests_waiting", "Sequences in the queue."),
                ("kv_cache_usage_ratio", "The share of the KV cache's limit that running sequences hold."),
            )
        ]
        self.prompt_tokens, self.cached_tokens, self.new_tokens = (
            Counter(f"ortops_{name}", text, registry=registry)
            for name, text in (
                ("prompt_tokens", "Tokens of the prompts that were admitted."),
                ("cached_prompt_tokens", "Tokens of finished requests' prompts that came from the KV cache."),
                ("generated_tokens", "New tokens."),
            )
        )
        self.first_token, self.between_tokens = (
            Histogram(f"ortops_{name}_seconds", text, buckets=_SECONDS, registry=registry)
            for name, text in (
                ("time_to_first_token", "From a request's admission to each of its sequences' first token."),
                ("time_between_tokens", "From a sequence's token to its next."),
            )
        )
        self._responses = Counter("ortops_responses", "By HTTP status.", ["status"], registry=registry)

    def count_response(self, status: int) -> None:
        self._responses.labels(status).inc()

    def report(self, load: tuple[int, int, float]) -> bytes:
        for gauge, value in zip(self._load, load, strict=True):
            gauge.set(value)
        return generate_latest(self._registry)
