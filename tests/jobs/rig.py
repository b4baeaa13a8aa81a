"""Batch files, and what to compare of their answers."""

import json
import sys
from unittest.mock import patch

import pytest

from multigraft.cli.main import main


def batch(*flags):
    """Run the command in this process, and give 0 or its line of error."""
    line = ["multigraft", "batch", "--device", "cpu", "--num-threads", "1", *map(str, flags)]
    with patch.object(sys, "argv", line), pytest.raises(SystemExit) as ending:
        main()
    return ending.value.code


def request(custom_id, model=None, **fields):
    body = {"model": model, "prompt": f"Line {custom_id}", "max_tokens": 3, "temperature": 0}
    line = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return line | {"body": body | fields}


def write(path, lines):
    rows = (line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines)
    path.write_bytes(b"".join(row + b"\n" for row in rows))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def essence(path):
    """Each line, less its random ids, its time and its hits in the cache."""
    lines = read(path)
    for line in lines:
        del line["id"]
        if response := line["response"]:
            del response["request_id"]
            response["body"] |= {"id": None, "created": None}
            response["body"].get("usage", {}).pop("prompt_tokens_details", None)
            if response["body"].get("object") == "response":
                response["body"] |= {"created_at": None, "completed_at": None}
                response["body"]["usage"].pop("input_tokens_details")
                for item in response["body"]["output"]:
                    del item["id"]
    return lines
