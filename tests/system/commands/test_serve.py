import json
import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

from splitserve import Client, InvalidRequestError, Request, Sampling, UnavailableError
from tests.support.commands import Outcome, command
from tests.support.families import seeded_checkpoint
from tests.support.pictures import picture
from tests.support.processes import Traces, family, is_gone, segments_of, with_role
from tests.support.servers import serve, splitserve, start, wait_for

FREE_PORTS = ("--grpc-port=0", "--http-port=0")
ENDLESS = Request(prompt="The sea", sampling=Sampling(max_tokens=400, ignore_eos=True))


def failure(*arguments, env=None):
    """The error of a command that must print nothing else but progress."""
    run = splitserve(*arguments, "--log-level=error", env=env)
    error = Outcome(run.returncode, run.stdout, run.stderr).error
    others = [line for line in run.stderr.splitlines() if not line.startswith("Loading ")]
    assert (run.stdout, others) == ("", [error])
    return error


def test_a_server_hides_its_key_replaces_a_dead_encoder_and_drains(tiny, temp_folder):
    env = {"TMPDIR": temp_folder, "SPLITSERVE_API_KEY": "a-secret"}
    with serve(tiny, env=env) as server, Client(server.grpc_address, api_key="a-secret") as client:
        assert not [p for p in family(server) if "a-secret" in " ".join(p.cmdline())]
        assert "torch" not in Path(f"/proc/{server.pid}/maps").read_text()
        assert "key" in command("status", "--server", server.grpc_address).error
        assert command("status", "--server", server.grpc_address, env=env).status == 0

        [encoder] = with_role(server, "encoder")
        encoder.kill()
        assert client.ask("What is it?", picture(1), max_tokens=4, ignore_eos=True, temperature=0)
        assert with_role(server, "encoder") not in ([], [encoder])

        traces = Traces(server, temp_folder)
        replies = client.generate(ENDLESS)
        next(replies)
        server.process.terminate()
        assert list(replies)[-1].usage.completion_tokens == 400
        assert server.process.wait(60) == 0
        assert traces.left() == []
        assert "Traceback" not in server.log() and "a-secret" not in server.log()


def test_nothing_outlives_a_killed_launcher(tiny, temp_folder):
    with serve(tiny, env={"TMPDIR": temp_folder}) as server:
        traces = Traces(server, temp_folder)
        server.process.kill()
        wait_for(lambda: not traces.left())


def test_the_decoders_death_ends_the_server_and_leaves_nothing(tiny, temp_folder):
    flags = ("--executor=inproc", "--num-encoders=0", *FREE_PORTS)
    with start("serve", tiny, *flags, env={"TMPDIR": temp_folder}) as server:
        [decoder] = server.wait_until(lambda: with_role(server, "decoder"))
        server.wait_until(lambda: segments_of(decoder))
        traces = Traces(server, temp_folder)
        decoder.kill()
        assert server.process.wait(60) == 1
        assert server.log().splitlines()[-1].startswith("error: The decoder was killed")
        assert traces.left() == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("role", ["download", "encoder"])
def test_a_signal_during_the_start_leaves_nothing(tiny, temp_folder, planted, number, role):
    slow_download = """
        import sys, time
        if "download" in sys.orig_argv:
            from shared.model.checkpoint import Checkpoint
            Checkpoint.resolve = lambda *_: time.sleep(600)
    """
    env = {"TMPDIR": temp_folder} | (planted(slow_download) if role == "download" else {})
    with start("serve", tiny, *FREE_PORTS, env=env) as server:
        server.wait_until(lambda: with_role(server, role))
        processes = family(server)
        server.process.send_signal(number)
        assert server.process.wait(60) == 0
        assert all(map(is_gone, processes)) and not list(temp_folder.glob("splitserve-*"))
        assert server.log() == ""


@pytest.mark.parametrize(
    ("line", "number", "status"),
    [(("serve", *FREE_PORTS), signal.SIGTERM, 0), (("ask", "Why?"), signal.SIGINT, 130)],
    ids=["serve", "ask"],
)
@pytest.mark.ci
def test_a_signal_that_interrupts_no_wait_is_still_heard(planted, line, number, status):
    # One that lands just before the main thread sleeps is noted by Python, and wakes nobody. To
    # get that state every time, another thread takes the signal while the main one is asleep.
    env = planted(f"""
        import signal, sys, threading, time

        def main_thread_waits_for_launcher():
            frame = sys._current_frames()[threading.main_thread().ident]
            return frame.f_code.co_name == "wait" and frame.f_back.f_code.co_name == "wait_for"

        def signal_this_thread():
            while not main_thread_waits_for_launcher():
                time.sleep(0.01)
            time.sleep(0.2)
            signal.pthread_kill(threading.get_ident(), {number:d})

        if "download" in sys.orig_argv:
            time.sleep(600)  # so that no news from a child wakes the launcher either
        threading.Thread(target=signal_this_thread, daemon=True).start()
    """)
    with start(*line, env=env | {"SPLITSERVE_MODEL": "/no/model"}) as run:
        assert run.process.wait(60) == status


@pytest.mark.long
def test_ctrl_c_cuts_a_drain_short(tiny, temp_folder):
    flags = ("--drain-timeout=600", "--pp=2", "--num-encoders=2")
    with serve(tiny, *flags, env={"TMPDIR": temp_folder}) as server:
        assert len(with_role(server, "encoder")) == 2
        traces = Traces(server, temp_folder)
        with Client(server.grpc_address) as client:
            replies = client.generate(ENDLESS)
            next(replies)
            os.kill(client.status().workers[0].pid, signal.SIGSTOP)  # the stream cannot end
            server.process.terminate()
            wait_for(lambda: client.status().state == "draining")
            server.process.send_signal(signal.SIGINT)
            with pytest.raises(UnavailableError):
                list(replies)
        assert server.process.wait(60) == 0
        assert traces.left() == []


def test_an_encoder_that_keeps_dying_ends_the_server(tiny, planted):
    env = planted("""
        import os, sys
        if "encoder" in sys.orig_argv:
            os._exit(7)
    """)
    error = failure("serve", tiny, *FREE_PORTS, env=env)
    assert "failed to start 3 times" in error and "status 7" in error


def short_lived_encoders(planted, work):
    """They load nothing, listen, do `work` and die."""
    return planted(f"""
        import os, sys, types
        if "encoder" in sys.orig_argv:
            def run(settings, on_listening, on_work):
                on_listening(settings.host, "")
                {work}
                os._exit(7)
            sys.modules["encoder_service.main"] = types.SimpleNamespace(run=run)
    """)


def test_encoders_that_come_up_and_then_die_by_themselves_end_the_server(tiny, planted):
    env = short_lived_encoders(planted, "pass")
    with start("serve", tiny, *FREE_PORTS, "--executor=inproc", env=env) as server:
        assert server.process.wait(400) == 1
        assert "error: The encoder died 5 times in a row" in server.log()


@pytest.mark.ci
def test_encoders_that_die_on_a_few_files_do_not(tiny, planted):
    env = short_lived_encoders(planted, "on_work(False)")
    with start("serve", tiny, *FREE_PORTS, "--executor=inproc", env=env) as server:
        server.wait_until(lambda: server.log().count("Starting another") >= 6)


@pytest.mark.ci
def test_a_model_without_media_gets_no_encoder_and_no_region():
    # All of the device is the decoder's, which would be refused if an encoder had to fit in.
    flags = ("--executor=inproc", "--memory-fraction=1", "--kv-cache-size=64MiB")
    with serve(seeded_checkpoint("llama"), *flags) as server, Client(server.grpc_address) as client:
        [decoder] = with_role(server, "decoder")
        assert not with_role(server, "encoder") and not segments_of(decoder)
        assert (client.status().encoders, client.status().region.total) == ((), 0)
        assert client.ask("Why?", max_tokens=8, ignore_eos=True, temperature=0)
        with pytest.raises(InvalidRequestError, match="takes no image"):
            client.ask("What is it?", picture(1))
        assert (client.sleep().state, client.wake().state) == ("sleeping", "ready")


def test_an_unknown_model_is_one_line():
    assert "no-such/model" in failure(
        "ask", "Why?", "--model=no-such/model", env={"HF_HUB_OFFLINE": 1}
    )


def test_an_unsupported_family_is_one_line(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba"}))
    assert "mamba" in failure("serve", tmp_path, *FREE_PORTS)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"model_type": "mamba"}, "mamba"),
        ({"model_type": "llama", "rope_scaling": {"type": "longrope"}}, "longrope"),
        ({"model_type": "llama"}, "the weights were asked for"),
    ],
    ids=["family", "option", "supported"],
)
def test_a_hub_models_config_is_checked_before_its_weights_are_downloaded(
    tmp_path, planted, config, named
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    env = planted(f"""
        import huggingface_hub

        def download(model, allow_patterns, **_):
            assert "safetensors" not in str(allow_patterns), "the weights were asked for"
            return {str(tmp_path)!r}

        huggingface_hub.snapshot_download = download
    """)
    assert named in command("serve", "owner/model", *FREE_PORTS, env=env).error


def test_a_fault_that_both_services_meet_is_one_line(tiny, tmp_path):
    broken = shutil.copytree(tiny, tmp_path / "model")
    (broken / "model.safetensors").unlink()
    assert "model.safetensors" in failure("serve", broken, *FREE_PORTS)


def test_a_port_in_use_is_one_line(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        error = failure("serve", tiny, "--grpc-port=0", f"--port={port}")
    assert str(port) in error and "--http-port" in error


def test_too_little_shared_memory_is_one_line(tiny):
    too_much = shutil.disk_usage("/dev/shm").total + 2**30
    error = failure("ask", "Why?", "--model", tiny, "--num-encoders=0", f"--region-size={too_much}")
    assert "/dev/shm" in error and "--region-size" in error


@pytest.mark.long
def test_the_services_run_apart_and_answer_as_one_server_does(tiny, server):
    with start("encoder", tiny, *FREE_PORTS) as encoder:
        encoder.wait_until_listening()
        with start("decoder", tiny, *FREE_PORTS, "--encoder", encoder.grpc_address) as decoder:
            decoder.wait_until_listening()
            both = ("--server", decoder.grpc_address, "--against", server.grpc_address)
            assert command("verify", *both).status == 0
    assert encoder.process.returncode == decoder.process.returncode == 0
