import grpc
import httpx
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from splitserve import AuthenticationError, Client, PermissionDeniedError, UnavailableError
from tests.support.calls import CHAT, COMPLETIONS, MESSAGES, RESPONSES, chat_body, refusal


def send(strict, method, path, key):
    request = strict.http.build_request(method, path, json=chat_body("Hi"))
    del request.headers["authorization"]
    if key:
        request.headers["authorization"] = f"Bearer {key}"
    return strict.http.send(request)


def channel_to(service, strict):
    trust = grpc.ssl_channel_credentials(strict.ca_file.read_bytes())
    return grpc.secure_channel(service.grpc_address, trust)


@pytest.mark.parametrize("key", [None, "wrong-secret"])
def test_every_call_needs_a_key(strict, key):
    routes = [("POST", CHAT), ("POST", COMPLETIONS), ("POST", "/tokenize"), ("GET", "/v1/models")]
    counting = (f"{RESPONSES}/input_tokens", f"{MESSAGES}/count_tokens")
    routes += [("POST", path) for path in (RESPONSES, MESSAGES, *counting)]
    for method, path in routes:
        assert "--api-key" in refusal(send(strict, method, path, key), 401)
    with Client(strict.decoder.grpc_address, api_key=key, ca_file=strict.ca_file) as client:
        for call in (lambda: client.ask("Hi"), client.model_info, client.status):
            with pytest.raises(AuthenticationError, match="--api-key") as caught:
                call()
            assert caught.value.request_id


def test_a_call_without_a_key_is_counted_and_logged_on_both_protocols(strict):
    def refusals():
        lines = send(strict, "GET", "/metrics", None).text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if '"UNAUTHENTICATED"' in line)

    before = refusals()
    send(strict, "POST", CHAT, None)
    with (
        Client(strict.decoder.grpc_address, ca_file=strict.ca_file) as client,
        pytest.raises(AuthenticationError) as caught,
    ):
        client.ask("Hi")
    assert refusals() == before + 2
    assert caught.value.request_id in strict.decoder.log()


@pytest.mark.parametrize("key", ["first-secret", "other-secret", "admin-secret"])
def test_each_key_opens_both_protocols(strict, key):
    assert send(strict, "POST", CHAT, key).status_code == 200
    with Client(strict.decoder.grpc_address, api_key=key, ca_file=strict.ca_file) as client:
        assert client.status().state == "ready"


@pytest.mark.parametrize("name", ["sleep", "wake", "start_profile", "stop_profile"])
def test_an_api_key_changes_no_state_where_there_is_an_admin_key(strict, name):
    with pytest.raises(PermissionDeniedError, match="--admin-key"):
        getattr(strict.client, name)()
    assert strict.client.status().state == "ready"


def test_the_encoder_needs_a_key(strict):
    with channel_to(strict.encoder, strict) as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary("/splitserve.v1.Encoder/Describe")(b"")
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_and_metrics_need_no_key(strict):
    for path in ("/health", "/ready", "/metrics"):
        assert send(strict, "GET", path, None).status_code == 200
    for service, name in [
        (strict.decoder, ""),
        (strict.decoder, "splitserve.v1.Inference"),
        (strict.encoder, ""),
    ]:
        with channel_to(service, strict) as channel:
            answer = HealthStub(channel).Check(HealthCheckRequest(service=name))
        assert answer.status == HealthCheckResponse.SERVING


def test_a_tls_server_speaks_nothing_else(strict):
    with pytest.raises(httpx.TransportError):
        httpx.get(strict.decoder.http_url.replace("https", "http") + "/health", trust_env=False)
    with Client(strict.decoder.grpc_address) as client, pytest.raises(UnavailableError):
        client.status()


def test_no_key_reaches_the_log_even_at_debug_level(strict):
    answers = [send(strict, "POST", CHAT, key) for key in ("wrong-secret", strict.key)]
    assert "secret" not in answers[0].text
    strict.decoder.wait_until(
        lambda: all(answer.headers["x-request-id"] in strict.decoder.log() for answer in answers)
    )
    assert "-secret" not in strict.decoder.log() + strict.encoder.log()
