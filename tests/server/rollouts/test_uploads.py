"""An upload that stalls or fills the disk, and the settings that allow one."""

import asyncio
import resource

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from multigraft.errors import AdapterError, OverloadedError
from multigraft.lora.history.local import LocalVersions
from multigraft.server.client import Client
from multigraft.server.rollouts import uploads
from multigraft.server.rollouts.access import require_access
from multigraft.server.settings import ServerSettings

HEAD = b'--edge\r\nContent-Disposition: form-data; filename="adapter_model.safetensors"\r\n\r\n'


def stall_after(data, root):
    unread = [{"type": "http.request", "body": HEAD + data, "more_body": True}]
    headers = [(b"content-type", b"multipart/form-data; boundary=edge")]

    async def receive():
        return unread.pop() if unread else await asyncio.Future()

    async def upload():
        request = Request({"type": "http", "headers": headers}, receive)
        async with uploads.Uploads(LocalVersions(root), [], 1 << 30).receive(request, "a"):
            pass

    asyncio.run(upload())


def test_a_stalled_upload_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(uploads, "MAX_IDLE_SECONDS", 0.05)
    with pytest.raises(HTTPException, match="408"):
        stall_after(b"some", tmp_path)
    assert not [*tmp_path.glob(".versions/.uploads/*")]


def test_a_failed_write_leaves_nothing(tmp_path):
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, usual[1]))
    try:
        with pytest.raises(OverloadedError, match="have room"):
            stall_after(bytes(2 << 20), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert not [*tmp_path.glob(".versions/.uploads/*")]


def test_an_admin_needs_an_adapter_dir_and_no_flag(tmp_path):
    require_access(Client(), ServerSettings(tenants_file=tmp_path, adapter_dir=tmp_path))
    with pytest.raises(AdapterError, match="--adapter-dir"):
        require_access(Client(), ServerSettings(tenants_file=tmp_path))
