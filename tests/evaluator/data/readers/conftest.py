import hashlib
import json
import threading
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

import pytest
from huggingface_hub import HfFileSystem, constants

from helpers.mock_hub import MockHubHandler

COMMITS = {"main": "a" * 40, "refs/pr/1": "b" * 40}


class MockDatasetHandler(MockHubHandler):
    """Serves team/set, whose files are `server.files[revision][path]`.

    `server.get_error_status(path)` may return a status to reply with instead.
    """

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append(path)
        _, is_known, route = path.partition("datasets/team/set")
        action, _, target = route.removeprefix("/").partition("/")
        matches = [
            (revision, commit, (target or "main").removeprefix(prefix).strip("/"))
            for revision, commit in COMMITS.items()
            for prefix in (revision, commit)
            if (target or "main").startswith(prefix)
        ]
        if status := self.server.get_error_status(path):
            return self.send_reply(status, b"")
        if not is_known or not matches:
            code = "RevisionNotFound" if is_known else "RepoNotFound"
            return self.send_reply(404, b"", {"X-Error-Code": code})
        revision, commit, name = matches[0]
        files, headers = self.server.files[revision], {"X-Repo-Commit": commit}
        entries = [
            {"type": "file", "size": len(text), "oid": "0", "path": file_name}
            for file_name, text in files.items()
        ]
        if action in ("", "revision"):
            reply = json.dumps({"id": "team/set", "sha": commit})
        elif action == "paths-info":
            names = parse_qs(body.decode())["paths"]
            reply = json.dumps([entry for entry in entries if entry["path"] in names])
        elif action == "tree" and not name:
            reply = json.dumps(entries)
        elif name in files:
            reply = files[name]
            headers["ETag"] = hashlib.sha256(reply.encode()).hexdigest()
        else:
            return self.send_reply(
                404, b"", headers | {"X-Error-Code": "EntryNotFound"}
            )
        self.send_reply(200, reply.encode(), headers)

    do_HEAD = do_POST = do_GET


@pytest.fixture
def dataset_hub(tmp_path, monkeypatch):
    """A local Hub for datasets, with empty caches and no delay between retries."""
    with ThreadingHTTPServer(("127.0.0.1", 0), MockDatasetHandler) as server:
        server.files, server.requests = {}, []
        server.get_error_status = lambda path: None
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        settings = {
            "huggingface_hub.constants.ENDPOINT": endpoint,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": template.replace(
                constants.ENDPOINT, endpoint
            ),
            "huggingface_hub.constants.HF_HUB_CACHE": str(tmp_path / "hub"),
            "huggingface_hub.constants.HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "huggingface_hub.constants.HF_HUB_OFFLINE": False,
            "huggingface_hub.hf_api.api.endpoint": endpoint,
            "datasets.config.HF_ENDPOINT": endpoint,
            "datasets.config.HF_DATASETS_CACHE": tmp_path / "datasets",
            "datasets.config.HF_HUB_OFFLINE": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
            "datasets.config.USE_PARQUET_EXPORT": False,
            "time.sleep": lambda seconds: None,
        }
        for name, value in settings.items():
            monkeypatch.setattr(name, value)
        HfFileSystem.clear_instance_cache()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
