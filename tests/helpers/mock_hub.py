"""A Hub that serves the directories under `server.root` as model repositories."""

import hashlib
import json
import math
import re
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@dataclass
class HubFailure:
    """The next `count` requests whose path matches get the response `status`."""

    status: int
    path_pattern: str = ""
    count: float = math.inf


class MockHubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        parts = unquote(urlsplit(self.path).path).split("/")[1:]
        is_api = parts[0] == "api"
        owner, name, *route = parts[2:] if is_api else parts
        directory = self.server.root / owner / name
        failure = self.server.failure
        if failure.count > 0 and re.search(failure.path_pattern, self.path):
            failure.count -= 1
            self.send_reply(failure.status, b"")
        elif not directory.is_dir():
            self.send_reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif is_api and route[:1] == ["tree"] and not route[2:]:
            entry = {"type": "file", "size": 1, "oid": "0"}
            paths = [path.relative_to(directory) for path in directory.rglob("*.*")]
            entries = [entry | {"path": str(path)} for path in paths]
            self.send_reply(200, json.dumps(entries).encode())
        elif is_api and route[:1] != ["tree"]:
            self.send_reply(200, json.dumps({"id": name, "sha": COMMIT}).encode())
        elif (path := directory.joinpath(*route[2:])).is_file():
            data = path.read_bytes()
            self.send_reply(200, data, {"ETag": hashlib.sha256(data).hexdigest()})
        else:
            self.send_reply(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_reply(self, status, body, headers=None):
        self.send_response(status)
        defaults = {"Content-Length": len(body), "X-Repo-Commit": COMMIT}
        for header in (defaults | (headers or {})).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
