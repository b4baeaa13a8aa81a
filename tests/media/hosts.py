"""A web server on loopback, which a test tells what to answer."""

import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Host(ThreadingHTTPServer):
    daemon_threads = False

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.name = f"127.0.0.1:{self.server_port}"
        self.pages, self.asked = {}, []

    def add(self, content=b"", status=200, **headers):
        """Gives a new page's URL. `content` may be a function that yields pieces."""
        path = f"/{len(self.pages)}"
        self.pages[path] = content, status, headers
        return f"http://{self.name}{path}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        content, status, headers = self.server.pages[self.path.partition("?")[0]]
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        with suppress(ConnectionError):
            self.end_headers()
            for piece in content() if callable(content) else [content]:
                self.wfile.write(piece)

    def log_message(self, *_):
        pass


@contextmanager
def hosting():
    with Host() as host:
        thread = threading.Thread(target=host.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield host
        finally:
            host.shutdown()
            thread.join()
