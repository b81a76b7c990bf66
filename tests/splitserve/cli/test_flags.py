import re
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from splitserve.cli import app, services
from splitserve.cli.flags import options_of, parse_size
from splitserve.protocol.errors import StartupError
from splitserve.settings import DECODER_SHARE, DecoderSettings, EncoderSettings, ServerSettings
from tests.support.commands import command

DOCS = Path(__file__).parents[3] / "docs"


@pytest.fixture
def settings_from(monkeypatch):
    """The settings that `serve` would start with."""
    seen = []

    def note(settings):
        seen.append(settings)
        raise typer.Exit

    def run(*flags, **env):
        assert command("serve", *flags, env=env).status == 0
        return seen.pop()

    monkeypatch.setattr("splitserve.launcher.Launcher", note)
    return run


def test_no_flag_gives_the_defaults(settings_from):
    assert settings_from() == ServerSettings()
    assert (ServerSettings().grpc_port, EncoderSettings().grpc_port) == (50051, 50052)


def test_flags_and_variables_give_the_same_settings(settings_from):
    expected = ServerSettings(
        model="m",
        pp=2,
        async_scheduling=False,
        ignore_tools=True,
        region_size=512 * 2**20,
        encoder=("a:1", "[::1]:2"),
        api_key=("k,1", "k2"),
        mm_processor_kwargs={"fps": 2},
        drain_timeout=0,
    )
    assert expected == settings_from(
        *("m", "--pp=2", "--no-async-scheduling", "--ignore-tools", "--region-size=512MiB"),
        *("--encoder=a:1", "--encoder=[::1]:2", "--api-key=k,1", "--api-key=k2"),
        *('--mm-processor-kwargs={"fps": 2}', "--drain-timeout=0"),
    )
    assert expected == settings_from(
        SPLITSERVE_MODEL="m",
        SPLITSERVE_PP="2",
        SPLITSERVE_NO_ASYNC_SCHEDULING="1",
        SPLITSERVE_NO_PREFIX_CACHE="false",
        SPLITSERVE_IGNORE_TOOLS="True",
        SPLITSERVE_REGION_SIZE="512MiB",
        SPLITSERVE_ENCODER="a:1, [::1]:2",
        SPLITSERVE_API_KEY="k,1 k2",
        SPLITSERVE_MM_PROCESSOR_KWARGS='{"fps": 2}',
        SPLITSERVE_DRAIN_TIMEOUT="0",
        SPLITSERVE_TP="",
    )


def test_a_flag_beats_its_variable(settings_from):
    assert settings_from("--pp=3", SPLITSERVE_PP="2").pp == 3


def test_the_model_may_be_given_as_a_flag(settings_from):
    for words in (["m"], ["--model", "m"], ["m", "--model=m"]):
        assert settings_from(*words, SPLITSERVE_MODEL="other").model == "m"


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--dtype half", {"dtype": "float16"}),
        ("--quantization int8", {"quantization": "int8"}),
        ("--quantization None", {"quantization": None}),
        ("--dtype float", {"dtype": "float32"}),
        ("--max-model-len 32k", {"max_model_len": 32_000}),
        ("--max-model-len 32K", {"max_model_len": 32_768}),
        ("--max-model-len 32.3k", {"max_model_len": 32_300}),
        ("--max-model-len 1M", {"max_model_len": 2**20}),
        ("--max-num-batched-tokens 2K", {"max_num_batched_tokens": 2048}),
        ("--no-enable-prefix-caching", {"prefix_cache": False}),
        ("--enable-prefix-caching --async-scheduling --enable-chunked-prefill", {}),
        ("--enable-sleep-mode --scheduling-policy priority --disable-log-requests", {}),
        ("--enable-auto-tool-choice --tool-call-parser qwen3_coder", {}),
        ("--reasoning-parser qwen3", {"reasoning_parser": "auto"}),
    ],
)
def test_vllms_spellings_mean_what_they_mean_there(settings_from, flags, settings):
    assert settings_from(*flags.split()) == ServerSettings(**settings)


@pytest.mark.parametrize("auto", ["auto", "-1"])
def test_a_flag_that_asks_for_the_default_beats_its_variable(settings_from, auto):
    env = {"SPLITSERVE_MAX_MODEL_LEN": "1k", "SPLITSERVE_NO_PREFIX_CACHE": "1"}
    assert settings_from(**env) == ServerSettings(max_model_len=1000, prefix_cache=False)
    flags = ("--max-model-len", auto, "--enable-prefix-caching")
    assert settings_from(*flags, **env) == ServerSettings()


def test_aliases_work_and_have_no_variable(settings_from):
    settings = settings_from("--port=81", "--pipeline-parallel-size=2", "--tensor-parallel-size=3")
    assert (settings.http_port, settings.pp, settings.tp) == (81, 2, 3)
    assert settings_from(SPLITSERVE_PORT="tcp://10.0.0.1:80").http_port == 8000


@pytest.mark.parametrize(
    ("text", "size"),
    [("512MiB", 2**29), ("2GB", 2 * 10**9), ("1.5 gib", 3 * 2**29), ("4096", 4096), ("7k", 7000)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("--pp=0", "--pp must be at least 1"),
        ("--model=other", "--model: MODEL names another"),
        ("--max-model-len=32kb", "'32kb' is not a whole number"),
        ("--scheduling-policy=random", "--scheduling-policy"),
        ("--pp=two", "--pp: 'two' is not a whole number"),
        ("--http-port=70000", "--http-port must be at most 65535"),
        ("--port=50051", "--grpc-port and --http-port"),
        ("--step-timeout=nan", "--step-timeout"),
        ("--region-size=3Q", "such as 512MiB"),
        ("--dtype=fp32", "one of auto, float32"),
        ("--quantization=awq", "takes only int8, not 'awq'"),
        ("--api-key=", "--api-key is empty"),
        ("--admin-key=é", "--admin-key must be printable"),
        ("--mm-processor-kwargs=[]", "not a JSON object"),
        ("--encoder=http://a:1", "HOST:PORT"),
        ("--executor=inproc --pp=2", "one rank"),
        ("--executor=inproc --prefill-context-parallel-size=2", "drop --pp, --tp and --pcp"),
        ("--nnodes=2 --tp=2", "each host takes whole stages; raise --pp"),
        ("--nnodes=2 --pp=2 --node-rank=2", "--node-rank is 2, but --nnodes is 2"),
        ("--nnodes=2 --pp=2 --headless", "give a --node-rank"),
        ("--master-addr=leader:29501", "the port is --master-port"),
        ("--kv-cache-size=1GB --kv-cache-tokens=9", "not both"),
        ("--ssl-certfile=a.pem", "--ssl-keyfile"),
        ("--max-num-seq=1", "--max-num-seqs"),
        ("--device=gpu", "--device must be auto, cpu or cuda:N"),
        ("--encoder-device=cuda:-1", "--encoder-device must be"),
        ("--gpu-memory-utilization=90", "--memory-fraction must be at most 1"),
        ("--encoder-memory-fraction=0", "--encoder-memory-fraction must be at least"),
    ],
)
def test_a_bad_flag_gets_one_line_that_names_it(flags, named):
    assert named in command("serve", "/no/model", *flags.split()).error


def test_a_bad_variable_is_named():
    assert "SPLITSERVE_PP" in command("serve", "/no/model", env={"SPLITSERVE_PP": "x"}).error


def test_a_server_flag_is_refused_where_it_would_do_nothing():
    assert "--pp" in command("ask", "Why?", "--server=unix:/no/server", "--pp=2").error


@pytest.mark.parametrize("name", ["serve", "encoder", "decoder"])
def test_other_systems_are_pointed_to_compose(monkeypatch, name):
    monkeypatch.setattr("splitserve.settings.sys", type("sys", (), {"platform": "darwin"}))
    assert "docker compose" in command(name, "/no/model").error


def test_private_encoders_share_the_model_but_not_the_network_settings():
    server = ServerSettings(model="m", dtype="float16", ssl_certfile="c", ssl_keyfile="k")
    assert server.for_encoder("unix:/e") == EncoderSettings(
        model="m", dtype="float16", host="unix:/e", grpc_port=50051, http_port=8000
    )
    assert type(server.for_decoder()) is DecoderSettings
    assert server.private_encoders == 1
    assert ServerSettings(encoder=("a:1",)).private_encoders == 0


@pytest.mark.parametrize("encoders", [1, 2, 64])
def test_the_default_shares_of_one_device_add_up_to_less_than_all(encoders):
    encoder = ServerSettings(num_encoders=encoders).for_encoder("unix:/e")
    assert DECODER_SHARE + encoders * encoder.memory_fraction == pytest.approx(0.9)
    assert DECODER_SHARE + EncoderSettings().memory_fraction < 1


@pytest.mark.parametrize(
    ("flags", "device", "share"),
    [
        ("--device=cuda:1", "cuda:1", 0.2),
        ("--gpu-memory-utilization=0.9", "auto", 0.1),
        ("--memory-fraction=0.9 --encoder-device=cuda:0", "cuda:0", 0.1),
        ("--memory-fraction=1 --encoder-device=cuda:3", "cuda:3", 0.2),
        ("--encoder-memory-fraction=0.3 --num-encoders=2", "auto", 0.15),
    ],
)
def test_encoders_get_their_own_device_and_share(settings_from, flags, device, share):
    encoder = settings_from(*flags.split()).for_encoder("unix:/e")
    assert (encoder.device, encoder.memory_fraction) == (device, pytest.approx(share))


@pytest.mark.parametrize("shares", [{"memory_fraction": 1}, {"encoder_memory_fraction": 0.4}])
def test_shares_that_exceed_one_device_are_refused(shares):
    with pytest.raises(StartupError, match=r"--memory-fraction .* --encoder-memory-fraction"):
        ServerSettings(**shares).for_encoder("unix:/e")


def test_help_and_client_commands_import_no_service(tmp_path):
    (tmp_path / "in").write_text('{"custom_id": "a", "body": {}}')
    program = """
import contextlib, sys
from splitserve.cli import main
nowhere = "--server=unix:no-server"
helps = ("--help", "serve --help")
for line in (*helps, "status", "sleep", "wake", "profile", "verify", "ask why", "batch in out"):
    sys.argv = ["splitserve", *line.split(), *[nowhere] * ("--help" not in line)]
    with contextlib.suppress(SystemExit):
        main()
print({"torch", "transformers", "shared", "decoder_service", "encoder_service"} & {*sys.modules})
"""
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    assert run.stderr.count("error: No answer from unix:no-server") == 7
    assert run.stdout.splitlines()[-1] == "set()"


def test_the_docs_give_every_setting_with_its_default_and_its_help():
    text = (DOCS / "commands.md").read_text().partition("## Flags of the services")[2]
    rows = {row.split("`")[1]: row for row in text.splitlines() if row.startswith("| `--")}
    owners = {
        "encoder": {option.name for option in options_of(EncoderSettings)},
        "decoder": {option.name for option in options_of(DecoderSettings)},
    }
    expected = {}
    for option in options_of(ServerSettings):
        names = ", ".join(f"`{name}`" for name in (option.name, *option.flag.aliases))
        owner = [name for name, flags in owners.items() if option.name in flags] or ["serve"]
        cells = names, "both" if owner[1:] else owner[0], option.shown_default, option.help
        expected[option.name] = f"| {' | '.join(cells)} |"
    assert rows == expected


def test_the_docs_name_every_command_and_every_flag_of_the_client_commands():
    text = "".join((DOCS / name).read_text() for name in ("commands.md", "batch.md"))
    documented = set(re.findall(r"--[a-z-]+", text))
    for name, each in typer.main.get_command(app).commands.items():
        assert f"`splitserve {name}" in text
        if name != "bench" and not hasattr(services, name):
            flags = {flag for param in each.params for flag in param.opts if flag.startswith("--")}
            assert flags <= documented
