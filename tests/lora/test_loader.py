"""The order in which adapters' weights are read."""

import logging
import threading
from contextvars import copy_context
from queue import SimpleQueue
from types import SimpleNamespace

from multigraft.core.adapter import Adapter, AdapterRef
from multigraft.lora import loader
from multigraft.utils.tenant_threads import current_tenant


def test_tenants_take_turns(monkeypatch):
    monkeypatch.setattr(loader, "_NUM_THREADS", 1)
    monkeypatch.setattr(loader, "_MAX_THREADS", 1)
    may_read, loaded = threading.Event(), SimpleQueue()

    def ref(tenant, number):
        return AdapterRef(
            tenant, number, 1, lambda: may_read.wait() and Adapter("", {}), tenant=tenant
        )

    backend = SimpleNamespace(prepare_adapter=dict, bytes_per_value=4)
    reads = loader.Loader(backend, lambda ref, _: loaded.put(ref), lambda: None)
    refs = [*(ref("busy", number) for number in range(50)), ref("light", 0)]
    for each in refs:
        reads.start(each)
    may_read.set()
    order = [loaded.get() for _ in refs]
    reads.close()
    assert order.index(refs[-1]) <= 2
    assert [each for each in order if each.tenant == "busy"] == refs[:-1]


def test_a_failed_read_has_a_line(caplog):
    results = SimpleQueue()
    reads = loader.Loader(None, lambda _, result: results.put(result), lambda: None)
    with caplog.at_level(logging.INFO, "multigraft.adapters"):
        reads.start(AdapterRef("/folder", 0, 1, lambda: 1 / 0, name="unread"))
        error = results.get()
    reads.close()
    # Other engines in this process log their evictions late.
    [line] = [each for each in caplog.records if "unread" in str(vars(each))]
    assert line.fields == {"event": "failure", "adapter": "unread", "reason": str(error)}


def test_a_ref_is_read_in_the_turn_of_the_tenant_that_asked(saved, registry):
    context = copy_context()
    context.run(current_tenant.set, "acme")
    [(ref, _)] = context.run(registry.resolve, saved.path)
    [(same, _)] = registry.resolve(saved.path)
    assert (ref.tenant, same.tenant, ref) == ("acme", "", same)
