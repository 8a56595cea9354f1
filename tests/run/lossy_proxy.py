"""A proxy of MinIO that hangs up in place of answering a file's first creation and its first conditional change.

The client then tries again, and finds what it has written in its way. Prints the path of each such write.
"""

from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PORT = 9001
lost = set()


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def relay(self):
        server = HTTPConnection("127.0.0.1", 9000)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        server.request(self.command, self.path, body, dict(self.headers))
        answer = server.getresponse()
        content = answer.read()
        writes = {(self.path, condition) for condition in ("If-Match", "If-None-Match") if condition in self.headers}
        if self.command == "PUT" and answer.status == 200 and writes - lost:
            lost.update(writes)
            print(self.path, flush=True)
            self.close_connection = True
            return
        self.send_response_only(answer.status)
        headers = {"Content-Length": len(content)} | dict(answer.getheaders())
        headers.pop("Transfer-Encoding", None)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


if __name__ == "__main__":
    with ThreadingHTTPServer(("127.0.0.1", PORT), Relay) as proxy:
        print("listening", flush=True)
        proxy.serve_forever()
