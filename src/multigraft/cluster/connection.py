"""Start a Ray on this machine, or join a cluster, for the length of a command."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from unittest import mock

from multigraft.cluster import loopback
from multigraft.errors import InvalidRequestError, MultigraftError
from multigraft.utils import checks

_OBJECT_STORE_BYTES = 256 << 20  # Ray's object store carries only the largest bodies.
# The user's own values come before these.
_ANY_RAY = {"RAY_DISABLE_FAILURE_SIGNAL_HANDLER": "1"}  # which prints a stack for SIGTERM
_LOCAL_RAY = _ANY_RAY | {
    "PYTHONWARNINGS": "ignore::DeprecationWarning",  # Ray warns of its own calls.
    "RAY_COLOR_PREFIX": "0",
    # A replica's lines name it. Ray would merge those that differ only in words with digits.
    "RAY_DEDUP_LOGS": "0",
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_SERVE_LOG_TO_STDERR": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # which would copy the working directory
    "RAY_gcs_rpc_server_reconnect_timeout_s": "10",  # for which Ray outlives a killed command
    # The replicas share their cores with Ray itself.
    "RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_worker_niceness": "0",
}


@contextmanager
def local_ray(num_cpus: int) -> Iterator[None]:
    _check_installed()
    loopback.restrict_to_loopback()
    os.environ.update(_LOCAL_RAY | os.environ)
    import ray

    # Ray opens its own folders to all users. A socket's path has to be short.
    parent = os.environ.get("RAY_TMPDIR", "/tmp")
    with TemporaryDirectory(prefix="multigraft-", dir=parent, ignore_cleanup_errors=True) as folder:
        try:
            with loopback.without_dashboard():
                ray.init(
                    "local",
                    num_cpus=num_cpus,
                    resources={"TPU": 0},  # A metadata service would be asked about one.
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    _temp_dir=folder,
                )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


@contextmanager
def joined_ray(address: str) -> Iterator[None]:
    _check_installed()
    if address == "local" or "://" in address or not address:
        raise checks.refuse("--ray-address", address, "HOST:PORT of the cluster's head, or auto")
    os.environ.update(_ANY_RAY | os.environ)
    import ray

    # The dashboard shows the command lines of jobs and processes, and flags may hold secrets.
    title = " ".join(["multigraft", *sys.argv[1:2]])
    ray._raylet.setproctitle(title)  # type: ignore[attr-defined]
    try:
        with mock.patch("ray._private.utils.get_entrypoint_name", return_value=title):
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise MultigraftError(f"cannot join Ray at --ray-address {address}: {error}") from error
    try:
        yield
    finally:
        ray.shutdown()


def _check_installed() -> None:
    if not find_spec("ray"):
        raise InvalidRequestError(
            "--replicas and --ray-address need Ray; install it with: pip install 'multigraft[ray]'"
        )
