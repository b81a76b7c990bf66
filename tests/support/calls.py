"""Small requests in both protocols, and checks on what they leave behind."""

import base64
import json
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

from splitserve import Message, Request, Sampling
from tests.support.servers import wait_for

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(source, **options):
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url, **options}}


def user(*parts):
    """A chat message of text, pictures' bytes and ready parts."""
    forms = {str: lambda text: {"type": "text", "text": text}, bytes: image_part, dict: dict}
    return {"role": "user", "content": [forms[type(part)](part) for part in parts]}


def chat_body(*parts, **fields):
    return {"messages": [user(*parts)], "max_tokens": 4, "temperature": 0, **fields}


def question(*parts, **sampling):
    options = {"max_tokens": 4, "temperature": 0, **sampling}
    return Request(messages=(Message("user", parts),), sampling=Sampling(**options))


def bits(http, body):
    """The tokens and log-probabilities of an answer over HTTP."""
    answer = http.post(CHAT, json={**body, "logprobs": True, "return_token_ids": True})
    assert answer.status_code == 200, answer.text
    [choice] = answer.json()["choices"]
    return choice["token_ids"], [token["logprob"] for token in choice["logprobs"]["content"]]


def refusal(answer, status=400):
    """The message of an error in OpenAI's shape."""
    assert answer.status_code == status, answer.text
    return answer.json()["error"]["message"]


def events(text):
    *lines, last = text.removesuffix("\n\n").split("\n\n")
    assert last == "data: [DONE]"
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def named_events(text):
    """The events of a Responses or Messages stream, each of which is named after its type."""
    found = []
    for lines in text.removesuffix("\n\n").split("\n\n"):
        name, data = lines.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found


def open_requests(client):
    status = client.status()
    return status.running + sum(status.waiting.values())


def wait_until_nothing_is_held(client):
    def idle():
        status = client.status()
        pools = (status.kv_cache, status.region)
        return not open_requests(client) and all(p.free + p.cached == p.total for p in pools)

    wait_for(idle)


def post_unread(url, body, *, key="", ca_file=None, headers=None):
    """A connection that has sent a chat request, and reads only when the test does."""
    target = urlsplit(url)
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect((target.hostname, target.port))
    if ca_file:
        context = ssl.create_default_context(cafile=ca_file)
        connection = context.wrap_socket(connection, server_hostname=target.hostname)
    content = json.dumps(body).encode()
    fields = {"host": target.netloc, "authorization": f"Bearer {key}", "connection": "close"}
    fields |= {"content-length": len(content), **(headers or {})}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n".encode() + content)
    return connection


def make_certificate(folder, name="IP:127.0.0.1"):
    """A self-signed certificate for one name, and its key."""
    chain, key = folder / "certificate.pem", folder / "key.pem"
    options = (
        "req -x509 -nodes -days 2 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 "
        f"-subj /CN=test -addext subjectAltName={name}"
    )
    command = ["openssl", *options.split(), "-out", chain, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return chain, key
