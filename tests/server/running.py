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

    def samples(self, name):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples if sample.name == name]

    def metric(self, name):
        return sum(sample.value for sample in self.samples(name))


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
            with httpx.Client(**usual | client) as http:
                http.get("/health").raise_for_status()
                yield Running(process, found[1], log, http)
        finally:
            process.kill()
            process.wait()
