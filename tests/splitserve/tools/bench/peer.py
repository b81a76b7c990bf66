"""Another maker's server, as the benchmark sees it: OpenAI's stream, with faults to order.

Run as a script, it listens on the given port.
"""

import json
import sys
import threading
import time
from contextlib import contextmanager, nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TEMPLATE_TOKENS = 9
PHOTO_TOKENS = 1000


class Peer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, port=0, *, photo_tokens=PHOTO_TOKENS, photo_s=0, most_tokens=10**6):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.photo_tokens, self.photo_s, self.most_tokens = photo_tokens, photo_s, most_tokens
        self.requests = []  # (time, content, authorization)
        self.engine = threading.Lock()  # a photo holds it, and so freezes the streams
        self.events = None  # sent in place of an answer
        self.metrics = None


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        text = {"/v1/models": "", "/metrics": self.server.metrics}.get(self.path)
        self.send_response(404 if text is None else 200)
        self.end_headers()
        self.wfile.write((text or "").encode())

    def do_POST(self):
        peer = self.server
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        content = body["messages"][0]["content"]
        peer.requests.append((time.monotonic(), content, self.headers["authorization"]))
        self.send_response(200)
        self.end_headers()
        with suppress(ConnectionError):
            for event in peer.events or self._answer(content, body["max_tokens"]):
                self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wfile.write(b"data: [DONE]\n\n")

    def _answer(self, content, max_tokens):
        peer = self.server
        yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        photos = sum(part["type"] == "image_url" for part in content)
        with peer.engine if photos else nullcontext():
            time.sleep(photos * peer.photo_s)
        count = min(max_tokens, peer.most_tokens)
        for _ in range(count):
            with peer.engine:
                time.sleep(0.002 if max_tokens > 128 else 0)
            yield {"choices": [{"delta": {"content": "word"}}]}
        words = sum(len(part.get("text", "").split()) for part in content)
        prompt_tokens = TEMPLATE_TOKENS + words + photos * peer.photo_tokens
        yield {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": count}}


@contextmanager
def running_peer(**options):
    with Peer(**options) as peer:
        threading.Thread(target=peer.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield peer
        finally:
            peer.shutdown()


if __name__ == "__main__":
    Peer(int(sys.argv[1])).serve_forever()
