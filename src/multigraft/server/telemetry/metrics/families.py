"""Builds Prometheus's families, with users' names as labels."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from multigraft.server.client import Client
from multigraft.utils.escaping import escape

MAX_ADAPTERS = 1024  # that are told apart for each tenant, since each adds series to the metrics
OTHER = "(other)"

Labels = tuple[tuple[str, str], ...]


class AdapterCap:
    """Bounds the series by adapter. One tenant cannot use up another's."""

    def __init__(self) -> None:
        self._named: defaultdict[str, set[str]] = defaultdict(set)  # by tenant

    def admit(self, tenant: str, adapter: str) -> str | None:
        """The adapter's name, or None if it counts with the rest."""
        named = self._named[tenant]
        if len(named) < MAX_ADAPTERS:
            named.add(adapter)
        return adapter if adapter in named else None


def reads_names(client: Client | None) -> bool:
    """Any client but an admin gets the same figures, and no adapter's or tenant's name."""
    return bool(client and client.is_admin)


def owner_labels(tenant: str, adapter: str | None, shows_names: bool) -> Labels:
    """An empty name gives no label, and None stands for the adapters that are not told apart."""
    labels: Labels = ()
    if adapter != "":
        labels += (("adapter", label(adapter) if adapter and shows_names else OTHER),)
    return (*labels, ("tenant", label(tenant))) if tenant and shows_names else labels


def label(name: str) -> str:
    """Spell a name so that no other has the same label, and none has that of the rest."""
    return r"\x28other)" if name == OTHER else escape(name.replace("\\", "\\\\"))


def counter(name: str, text: str, shared: dict[str, str], rows: Mapping[Labels, int]) -> Metric:
    family = CounterMetricFamily(name, text)
    for labels, count in rows.items():
        family.add_sample(f"{name}_total", shared | dict(labels), count)
    return family


def gauge(name: str, text: str, series: Iterable[dict[str, str]], value: float) -> Metric:
    family = GaugeMetricFamily(name, text)
    for labels in series:
        family.add_sample(name, labels, value)
    return family
