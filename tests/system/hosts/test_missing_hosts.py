"""A leader that starts first, and waits for a host that is late, wrong, or gone."""

import shutil
import signal

import pytest

from splitserve import UnavailableError
from tests.support.faults import answer, is_gone, question
from tests.support.hosts import ADMIN_KEY, LONG_ANSWERS, hosts_of, in_mid_stream
from tests.support.telemetry import Scrape
from tests.support.updates import trained

pytestmark = pytest.mark.ci

FLAGS = "--pp=2", "--nnodes=2", "--num-encoders=0", "--node-timeout=1", "--drain-timeout=600"
SHORT, LONG = question("Hello.", max_tokens=4), LONG_ANSWERS[1]
LOST = r"Host 1 \(.+, 127.0.0.1\) was lost"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory, tiny):
    """The tests take it through one life, in their order."""
    with hosts_of(tmp_path_factory.mktemp("hosts"), tiny, *FLAGS) as hosts:
        hosts.start_leader()
        yield hosts
        assert "Traceback" not in hosts.leader.log()


def why_not_ready(hosts):
    assert hosts.http.get("/health").status_code == 200
    ready = hosts.http.get("/ready")
    assert ready.status_code == 503
    return ready.json()["error"]["message"]


def rejoined(hosts):
    follower = hosts.followers.get(1)
    if follower is None or follower.process.poll() is not None:
        follower = hosts.start_follower()
    hosts.until_ready()
    return follower


def test_ready_names_a_host_that_has_not_joined(hosts):
    assert "Host 1 has not joined" in why_not_ready(hosts)
    with pytest.raises(UnavailableError, match="Host 1 has not joined"):
        answer(hosts.client, SHORT)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        (ADMIN_KEY + "!", "The key is not valid"),
        pytest.param("", "send the server's --admin-key", marks=pytest.mark.long),
    ],
)
def test_a_host_without_the_admin_key_is_refused(hosts, key, reason):
    assert reason in hosts.refusal(env={"SPLITSERVE_ADMIN_KEY": key})
    assert "for its key" in hosts.leader.log()


def test_a_host_with_other_weights_is_refused_and_both_say_why(hosts, tmp_path):
    reason = "Its digest of weights is"
    assert reason in hosts.refusal(model=trained(tmp_path, "text"))
    assert "was refused" in why_not_ready(hosts) and reason in why_not_ready(hosts)


def test_a_host_with_other_kernels_is_refused(hosts):
    other = {"SPLITSERVE_KERNELS": "reference"}
    assert "Its arithmetic is cpu reference" in hosts.refusal(env=other)


def test_past_the_deadline_requests_get_unavailable_until_the_host_is_back(hosts, tiny):
    rejoined(hosts)
    expected = answer(hosts.client, SHORT)
    [stream] = in_mid_stream(hosts.client, hosts.kill, [LONG])
    for call in (stream.answer, lambda: answer(hosts.client, SHORT), hosts.client.start_profile):
        with pytest.raises(UnavailableError, match=LOST):
            call()
    with pytest.raises(UnavailableError, match=LOST):
        hosts.client.update_weights(tiny)
    assert "Host 1" in why_not_ready(hosts)
    assert Scrape(hosts.http.get("/metrics").text)("splitserve_host_joined", node_rank="1") == 0

    hosts.client.sleep()  # neither waits for the host
    hosts.client.wake()
    rejoined(hosts)
    assert answer(hosts.client, SHORT) == expected


@pytest.mark.long
def test_a_second_host_of_one_rank_is_refused_and_the_first_serves_on(hosts):
    rejoined(hosts)
    ranks = hosts.ranks_of(1)
    assert "has that --node-rank" in hosts.refusal()
    assert answer(hosts.client, SHORT) and hosts.ranks_of(1) == ranks


@pytest.mark.long
def test_a_host_that_freezes_is_given_up_and_joins_again(hosts):
    follower = rejoined(hosts)
    expected = answer(hosts.client, SHORT)
    follower.process.send_signal(signal.SIGSTOP)
    try:
        hosts.until_host_is("lost")
    finally:
        follower.process.send_signal(signal.SIGCONT)
    hosts.until_host_is("joined")
    assert answer(hosts.client, SHORT) == expected


@pytest.mark.long
def test_a_host_whose_weights_are_written_over_ends_before_it_serves_them(hosts, tiny, tmp_path):
    rejoined(hosts)
    hosts.kill()
    follower = hosts.start_follower(model=shutil.copytree(tiny, tmp_path / "own"))
    hosts.until_host_is("joined")
    hosts.until_ready()
    trained(tmp_path / "own", "text")
    hosts.ranks_of(1)[0].kill()
    assert follower.process.wait(400) == 1 and "has changed" in follower.log()
    assert "Host 1" in why_not_ready(hosts)


def test_a_follower_outlives_its_leader_and_joins_the_next(hosts):
    follower = rejoined(hosts)
    expected, [rank] = answer(hosts.client, SHORT), hosts.ranks_of(1)
    hosts.leader.process.terminate()
    assert hosts.leader.process.wait(60) == 0 and "Traceback" not in hosts.leader.log()
    follower.wait_until(lambda: is_gone(rank))

    hosts.start_leader()
    hosts.until_ready()
    assert answer(hosts.client, SHORT) == expected
    for host in (follower, hosts.leader):  # the follower's drain ends with the leader
        host.process.terminate()
    assert follower.process.wait(60) == 0 and "Traceback" not in follower.log()
