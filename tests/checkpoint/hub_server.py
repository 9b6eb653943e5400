"""A stand-in for Hugging Face on the loopback."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve(repositories, home):
    """Yields the variables that lead to it, and the requests so far, as (method, path).

    `repositories` has files by name. acme/gated refuses its files, and acme/silent hangs.
    """
    commit, requests, stopping = "1" * 40, [], threading.Event()

    class Hub(BaseHTTPRequestHandler):
        def answer(self):
            path = self.path.partition("?")[0]
            requests.append((self.command, path))
            name = "/".join(path.removeprefix("/api/models").split("/")[1:3])
            files, status, error, body = repositories.get(name), 200, "", b"{}"
            if name == "acme/silent":
                stopping.wait()
                return
            if files is None:
                status, error = 404, "RepoNotFound"
            elif path.startswith("/api/"):
                listing = [{"rfilename": file} for file in files]
                body = json.dumps({"id": name, "sha": commit, "siblings": listing}).encode()
            elif name == "acme/gated":
                status, error = 401, "GatedRepo"
            else:
                body = files[path.rpartition("/")[2]]
            self.send_response(status)
            self.send_header("X-Error-Code", error)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_GET = do_HEAD = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "NO_PROXY": "127.0.0.1",
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
        }
        try:
            yield variables, requests
        finally:
            stopping.set()
            server.shutdown()
