"""Prometheus metrics. Only the one ingress counts, so they are whole however many replicas run."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from dermray.serving.answering import Answer

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        own: dict = {"namespace": "dermray", "registry": self.registry}
        self._requests = Counter("requests", "HTTP requests.", ["route", "status"], **own)
        self._errors = Counter("errors", "Requests that failed.", ["route", "status"], **own)
        self._latency = Histogram(
            "request_seconds", "Time to a successful reply.", ["route"], buckets=_SECONDS, **own
        )
        self.stages = Histogram(
            "stage_seconds", "Time in each stage.", ["stage"], buckets=_SECONDS, **own
        )
        self._batch_size = Histogram(
            "batch_size",
            "Photos that a replica was working on at once.",
            buckets=(1, 2, 4, 8, 16, 32, 64, 128),
            **own,
        )
        self._views = Histogram(
            "views", "Views spent on a diagnosis.", buckets=(1, 2, 3, 4, 6, 8, 10, 20, 64), **own
        )
        self._labels = Counter("predictions", "Diagnoses given.", ["label"], **own)
        self._unfamiliar = Counter("unfamiliar", "Diagnosed photos unlike training data.", **own)
        self.queue_depth = Gauge("queue_depth", "Requests waiting for a replica or in one.", **own)
        self.model = Info("model", "The model being served.", **own)
        self.index = Info("index", "The index being searched.", **own)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        if status >= 400:
            self._errors.labels(route, status).inc()
        else:  # refusals are instant, and would make an overloaded service look fast
            self._latency.labels(route).observe(seconds)

    def count_answer(self, answer: Answer, round_trip: float, is_diagnosis: bool) -> None:
        waited = max(0, round_trip - sum(answer.seconds.values()))
        for stage, seconds in {"queue": waited, **answer.seconds}.items():
            self.stages.labels(stage).observe(seconds)
        self._batch_size.observe(answer.batch_size)
        if is_diagnosis:
            prediction = answer.prediction
            self._views.observe(prediction.views)
            self._unfamiliar.inc(bool(prediction.unfamiliar))
            if prediction.label:
                self._labels.labels(prediction.label).inc()
