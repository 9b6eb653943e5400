"""Servers on loopback that note what they send: the web, Hugging Face, and SeaweedFS for S3."""

import http.client
import json
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote

from tests.processes import wait_until

KEY, SECRET = "tester", "a-secret-of-the-store"


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # (path, Range header, bytes) of each GET that succeeded
        self.failures = 0  # so many requests get a 503
        self.failures_after_download = 0  # what each download sets `failures` to
        self.hang_ups = 0  # so many downloads end early, with no length to show it
        self.has_ranges, self.authorization = True, None
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client may hang up."""


class _Files(SimpleHTTPRequestHandler):
    def send_head(self):
        server, file = self.server, Path(self.translate_path(self.path))
        if server.failures:
            server.failures -= 1
            return self.send_error(503)
        proof = self.headers["Authorization"] or self.path.partition("?")[2]
        if server.authorization not in (None, proof):
            return self.send_error(403)
        if self.command == "HEAD" or not file.is_file():
            return super().send_head()
        if server.hang_ups:
            server.hang_ups -= 1
            self.send_response(200)
            self.end_headers()
            self.wfile.write(file.read_bytes()[:1000])
            return None
        if not (server.has_ranges and (wanted := self.headers["Range"])):
            server.sent.append((self.path, None, file.stat().st_size))
            server.failures = server.failures_after_download
            return super().send_head()
        first, last = map(int, wanted.removeprefix("bytes=").split("-"))
        content = file.read_bytes()[first : last + 1]
        server.sent.append((self.path, wanted, len(content)))
        self.send_response(206)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)
        return None

    def log_message(self, *_):
        pass


def web_server(folder):
    return Server(partial(_Files, directory=folder))


class _Hub(_Files):
    """Hugging Face's API for a dataset acme/speech, as far as reading it needs."""

    def translate_path(self, path):
        return super().translate_path(path.removeprefix("/datasets/acme/speech/resolve/main"))

    def do_GET(self):
        path = unquote(self.path.partition("?")[0])
        if not path.startswith("/api/"):
            return super().do_GET()
        if not path.startswith("/api/datasets/acme/speech"):
            return self.answer(401, {}, error="RepoNotFound")
        if "/tree/" not in path:
            return self.answer(200, {"id": "acme/speech"})
        if not (folder := Path(self.directory + path.partition("/tree/main")[2])).is_dir():
            return self.answer(404, {}, error="EntryNotFound")
        return self.answer(200, [*map(self.describe, folder.iterdir())])

    def do_POST(self):
        names = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
        files = (Path(self.directory, name) for name in names)
        self.answer(200, [self.describe(file) for file in files if file.exists()])

    def describe(self, file):
        kind, status = "directory" if file.is_dir() else "file", file.stat()
        path = str(file.relative_to(self.directory))
        return {"type": kind, "path": path, "size": status.st_size, "oid": str(status.st_mtime_ns)}

    def answer(self, status, content, error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(json.dumps(content).encode())


def dataset_hub(folder):
    return Server(partial(_Hub, directory=folder))


class _Relay(BaseHTTPRequestHandler):
    """It hangs up while the server behind it is down."""

    def relay(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        behind = http.client.HTTPConnection("127.0.0.1", self.server.behind, timeout=30)
        with suppress(OSError, http.client.HTTPException):
            behind.request(self.command, self.path, body, dict(self.headers))
            content = (response := behind.getresponse()).read()
            if self.command == "GET" and response.status in (200, 206):
                self.server.sent.append((self.path, self.headers["Range"], len(content)))
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(content)
        behind.close()

    do_GET = do_HEAD = relay


class Seaweed:
    """`variables` point a client at it, through a relay that notes what is fetched."""

    def __init__(self, folder):
        self.folder, self.relay = folder, Server(_Relay)
        names = [
            f"{part}.port{x}" for part in ("master", "volume", "filer", "s3") for x in ("", ".grpc")
        ]
        with ExitStack() as stack:
            probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in names]
            self.ports = {name: x.getsockname()[1] for name, x in zip(names, probes, strict=True)}
        self.relay.behind = self.ports["s3.port"]
        user = {"name": KEY, "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
        identities = [user | {"actions": ["Admin", "Read", "List", "Write"]}]
        (folder / "s3.json").write_text(json.dumps({"identities": identities}))
        self.variables = {
            "AWS_ENDPOINT_URL": self.relay.url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def __enter__(self):
        self.start()
        wait_until(self._makes_bucket, interval=0.2)
        return self

    def __exit__(self, *_):
        self.stop()
        self.relay.__exit__()

    def start(self):
        flags = {"dir": ".", "ip": "127.0.0.1", "master.telemetry": "false", **self.ports}
        flags |= {"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0}
        flags |= {"master.volumeSizeLimitMB": 256, "master.peers": "none"}
        flags |= {"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"}
        command = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, stdout=log, stderr=log)

    def stop(self):
        self.process.kill()
        self.process.wait()

    def upload(self, folder, name):
        self._client().put(str(folder), f"corpora/{name}", recursive=True)
        return f"s3://corpora/{name}"

    def _client(self):
        import s3fs

        address = f"http://127.0.0.1:{self.ports['s3.port']}"
        return s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=address)

    def _makes_bucket(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.ports["s3.port"])):
            self._client().mkdir("corpora")
            return True
        assert self.process.poll() is None, (self.folder / "log").read_text()
        return False
