"""A real `multigraft serve` on loopback."""

import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.without_torch import WITHOUT_TORCH

SERVE = (sys.executable, "-m", "multigraft", "serve")


@dataclass
class Running:
    process: subprocess.Popen
    url: str
    log: Path
    http: httpx.Client

    def client(self, kind=openai.OpenAI, key="none"):
        return kind(base_url=f"{self.url}/v1", api_key=key, max_retries=0)

    def samples(self, *names):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name in names]

    def metrics(self, *names):
        """One scrape gives them all, so they are of one moment."""
        samples = self.samples(*names)
        return tuple(sum(each.value for each in samples if each.name == name) for name in names)

    def metric(self, name):
        return self.metrics(name)[0]


@contextmanager
def serving(*arguments, command=SERVE, env=None, **client):
    with TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as file:
            process = subprocess.Popen(
                [*command, *map(str, arguments), "--port", "0"],
                stdout=file,
                stderr=file,
                env=os.environ | WITHOUT_TORCH | (env or {}),
            )
        try:
            while not (found := re.search(r'at ((https?|unix):/[^\s"]+)["\n]', log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            usual = {"base_url": found[1], "timeout": 120, "trust_env": False}
            # At httpx's 5 s, which are uvicorn's too, a request could meet a closing connection.
            usual["limits"] = httpx.Limits(keepalive_expiry=1)
            with httpx.Client(**usual | client) as http:
                http.get("/health").raise_for_status()
                yield Running(process, found[1], log, http)
        finally:
            process.kill()
            process.wait()
