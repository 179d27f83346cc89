"""A webhook on loopback."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SECRET = "s3cretpath"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server = self.server
        server.posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        server.heard.append((self.path, self.headers))
        with suppress(OSError):
            if server.answer == "trickle":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nX: ")
                while not server.ending.wait(0.05):
                    self.wfile.write(b"x")
            elif server.answer == "silence":
                server.ending.wait()
            elif server.answer == "echo":
                self.wfile.write(self.path.encode() + b"\r\n")
            else:
                self.send_response(server.answer)
                self.send_header("Location", "/elsewhere")
                self.end_headers()

    def do_GET(self):
        self.server.heard.append((self.path, self.headers))

    def log_message(self, *_):
        pass


@contextmanager
def webhook(answer=200):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.answer, server.posts, server.heard, server.ending = answer, [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/hook/{SECRET}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.ending.set()
            server.shutdown()
