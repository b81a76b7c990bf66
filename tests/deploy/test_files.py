"""The deployment files agree with their formats, with the flags and with each other."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml
from jsonschema import Draft4Validator

from splitserve.cli import app
from splitserve.cli.flags import options_of, read_flags, variables
from splitserve.settings import DecoderSettings, EncoderSettings, ServerSettings
from tests.support.compose import ROOT, Image, instructions, load_compose
from tests.support.pictures import picture

SETTINGS = {"encoder": EncoderSettings, "decoder": DecoderSettings}
DRAIN_S = DecoderSettings().drain_timeout
MANIFESTS = sorted((ROOT / "deploy/kubernetes").glob("*.yaml"))
HOSTS = ROOT / "deploy/kubernetes/hosts.yaml"


def ports_of(arguments):
    """The HTTP and gRPC ports that the image listens on with these arguments, all of them known."""
    settings, flags = SETTINGS[arguments[0]], dict(zip(*[iter(arguments[1:])] * 2, strict=True))
    assert flags.keys() <= {option.name for option in options_of(settings)}
    http = flags.get("--http-port", Image().env["SPLITSERVE_HTTP_PORT"])
    return int(http), int(flags.get("--grpc-port", settings().grpc_port))


def test_compose_pins_its_images_and_publishes_on_loopback():
    for service in load_compose({})["services"].values():
        assert "build" in service or re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", ()))
        for mount in service.get("volumes", ()):
            assert not str(mount).startswith(".") or (ROOT / mount.partition(":")[0]).exists()


def test_compose_and_prometheus_name_the_ports_that_the_services_listen_on():
    services = load_compose({})["services"]
    encoder, decoder = (ports_of(services[name]["command"]) for name in SETTINGS)
    assert services["decoder"]["command"][-1] == f"encoder:{encoder[1]}"
    assert services["decoder"]["ports"] == [f"127.0.0.1:{port}:{port}" for port in decoder]
    jobs = yaml.safe_load((ROOT / "deploy/prometheus.yml").read_text())["scrape_configs"]
    assert jobs[0]["static_configs"][0]["targets"] == [f"decoder:{decoder[0]}"]
    assert jobs[1]["dns_sd_configs"][0]["port"] == encoder[0]
    for name in SETTINGS:
        assert int(services[name]["stop_grace_period"].removesuffix("s")) > DRAIN_S


def test_every_variable_in_the_files_is_one_that_a_command_reads():
    files = [ROOT / "Dockerfile", *ROOT.glob("compose*.yaml"), *MANIFESTS]
    named = {name for file in files for name in re.findall(r"SPLITSERVE_\w+", file.read_text())}
    assert named and named <= variables() | {"SPLITSERVE_NUM_THREADS"}  # which has no flag


@pytest.mark.parametrize("path", sorted({*MANIFESTS} - {HOSTS}), ids=lambda path: path.name)
def test_probes_and_services_name_the_ports_that_the_containers_listen_on(path):
    documents = list(yaml.safe_load_all(path.read_text()))
    served = {}
    for template in (it["spec"]["template"] for it in documents if it["kind"] == "Deployment"):
        pod, ports = template["spec"], []
        for container in pod.get("initContainers", []) + pod["containers"]:
            http, grpc = ports_of(container["args"])
            assert [port["containerPort"] for port in container["ports"]] == [http, grpc]
            assert {v["httpGet"]["port"] for k, v in container.items() if "Probe" in k} == {http}
            ports += [http, grpc]
        assert len(set(ports)) == len(ports)
        before_drain = sum(
            hook["sleep"]["seconds"] for hook in container.get("lifecycle", {}).values()
        )
        assert pod["terminationGracePeriodSeconds"] > before_drain + DRAIN_S
        served[template["metadata"]["labels"]["app"]] = ports[-2:]
    services = [it["spec"] for it in documents if it["kind"] == "Service"]
    assert served == {it["selector"]["app"]: [p["port"] for p in it["ports"]] for it in services}


@pytest.mark.ci
@pytest.mark.parametrize("path", MANIFESTS, ids=lambda path: path.name)
def test_the_manifests_fit_the_kubernetes_schema(path):
    from kubernetes_validate import ValidationError, validate

    documents = list(yaml.safe_load_all(path.read_text()))
    if path == HOSTS:  # Kubernetes knows the pods, but not the set around them
        documents[:1] = ({"apiVersion": "v1", "kind": "Pod"} | it for it in pods_of(documents[0]))
    for document in documents:
        validate(document, "1.33", strict=True)
        document["spec"]["selectors"] = {}
        with pytest.raises(ValidationError):
            validate(document, "1.33", strict=True)


def pods_of(lws):
    group = lws["spec"]["leaderWorkerTemplate"]
    return group["leaderTemplate"], group["workerTemplate"]


def settings_of(pod, monkeypatch, **injected):
    """What the command makes of a pod's arguments, once the kubelet has filled in variables."""
    [container] = pod["spec"]["containers"]
    fields = {"status.podIP": "127.0.0.2"}
    own = {
        variable["name"]: fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
        for variable in container.get("env", ())
    }
    env = Image().env | injected | own
    name, *arguments = (re.sub(r"\$\((\w+)\)", lambda m: env[m[1]], a) for a in container["args"])
    for variable in variables() & env.keys():
        monkeypatch.setenv(variable, env[variable])
    flags = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    return ServerSettings(**read_flags(ServerSettings, flags))


def test_a_groups_pods_are_the_hosts_of_one_decoder(monkeypatch):
    lws, *_ = yaml.safe_load_all(HOSTS.read_text())
    given = {"LWS_GROUP_SIZE": "3", "LWS_LEADER_ADDRESS": "leader"}
    leader, worker = (
        settings_of(pod, monkeypatch, **given, LWS_WORKER_INDEX=index)
        for pod, index in zip(pods_of(lws), "02", strict=True)
    )
    assert (leader.pp, leader.nnodes, leader.node_rank) == (3, 3, 0)
    assert leader.master_addr == "127.0.0.2"
    assert worker == dataclasses.replace(leader, node_rank=2, master_addr="leader")
    assert lws["spec"]["startupPolicy"] == "LeaderCreated"
    assert lws["spec"]["leaderWorkerTemplate"]["restartPolicy"] == "None"


def test_a_group_is_open_only_on_its_leaders_serving_ports(monkeypatch):
    lws, service, among_hosts, to_leaders = yaml.safe_load_all(HOSTS.read_text())
    settings = settings_of(pods_of(lws)[0], monkeypatch, LWS_GROUP_SIZE="2")
    ports = [settings.http_port, settings.grpc_port]
    [leader], [worker] = (pod["spec"]["containers"] for pod in pods_of(lws))
    assert [port["containerPort"] for port in leader["ports"]] == ports
    assert {v["httpGet"]["port"] for k, v in leader.items() if "Probe" in k} == {ports[0]}
    assert not any("Probe" in key for key in worker)

    hosts = {"leaderworkerset.sigs.k8s.io/name": lws["metadata"]["name"]}
    leaders = hosts | {"leaderworkerset.sigs.k8s.io/worker-index": "0"}
    assert service["metadata"]["name"] != lws["metadata"]["name"]  # the controller takes that
    assert service["spec"]["selector"] == leaders
    assert [port["port"] for port in service["spec"]["ports"]] == ports
    assert among_hosts["spec"] == {
        "podSelector": {"matchLabels": hosts},
        "ingress": [{"from": [{"podSelector": {"matchLabels": hosts}}]}],
    }
    assert to_leaders["spec"] == {
        "podSelector": {"matchLabels": leaders},
        "ingress": [{"ports": [{"port": port} for port in ports]}],
    }


def test_workers_outlast_their_leaders_drain():
    leader, worker = (pod["spec"] for pod in pods_of(next(yaml.safe_load_all(HOSTS.read_text()))))
    before_drain, workers_wait = (
        pod["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"] for pod in (leader, worker)
    )
    assert workers_wait >= before_drain
    assert leader["terminationGracePeriodSeconds"] > before_drain + DRAIN_S
    assert worker["terminationGracePeriodSeconds"] > workers_wait + DRAIN_S


# The fields that the manifest uses, after LeaderWorkerSet's v1 API. It stands in for the real CRD.
LWS_OUTLINE = """
properties:
  apiVersion: {enum: [leaderworkerset.x-k8s.io/v1]}
  kind: {enum: [LeaderWorkerSet]}
  metadata: {type: object}
  spec:
    required: [leaderWorkerTemplate]
    properties:
      replicas: {type: integer}
      startupPolicy: {enum: [LeaderCreated, LeaderReady]}
      leaderWorkerTemplate:
        required: [workerTemplate]
        properties:
          size: {type: integer}
          restartPolicy: {enum: [RecreateGroupOnPodRestart, None]}
          leaderTemplate: {type: object}
          workerTemplate: {type: object}
"""


def closed(schema):
    """Refuses unknown fields, as `kubectl apply` does."""
    if "items" in schema:
        return schema | {"items": closed(schema["items"])}
    if "properties" not in schema:
        return schema
    fields = {name: closed(field) for name, field in schema["properties"].items()}
    return {"additionalProperties": False} | schema | {"properties": fields}


@pytest.fixture(params=["outline", pytest.param("crd", marks=pytest.mark.long)])
def lws_schema(request):
    if request.param == "outline":
        return closed(yaml.safe_load(LWS_OUTLINE))
    if "LWS_CRD" not in os.environ:
        pytest.skip("needs LWS_CRD, the path of LeaderWorkerSet's CustomResourceDefinition")
    versions = yaml.safe_load(Path(os.environ["LWS_CRD"]).read_text())["spec"]["versions"]
    return closed(next(it["schema"]["openAPIV3Schema"] for it in versions if it["name"] == "v1"))


def test_the_leader_worker_set_fits_its_schema(lws_schema):
    def faults(right="", wrong=""):
        lws = next(yaml.safe_load_all(HOSTS.read_text().replace(right, wrong)))
        return [error.message for error in Draft4Validator(lws_schema).iter_errors(lws)]

    assert faults() == []
    assert faults("startupPolicy:", "startPolicy:")
    assert faults("size: 2", 'size: "2"')
    assert faults("restartPolicy: None", "restartPolicy: Never")


def compose_config(*files):
    for command in (["docker", "compose"], ["docker-compose"]):
        if shutil.which(command[0]) and not subprocess.run([*command, "version"]).returncode:
            command += [f"--file={ROOT / file}" for file in files]
            command += ["--env-file=/dev/null", "config", "--format=json"]
            clean = {name: os.environ[name] for name in ("PATH", "HOME")}
            return json.loads(subprocess.check_output(command, env=clean))["services"]
    pytest.skip("needs Docker Compose")


@pytest.mark.long
def test_docker_compose_reads_the_files_as_the_tests_do():
    theirs = compose_config("compose.yaml")
    on_gpu = compose_config("compose.yaml", "compose.gpu.yaml")
    ours = load_compose({})["services"]
    assert theirs.keys() == ours.keys()
    for name in SETTINGS:
        assert theirs[name]["command"] == ours[name]["command"]
        assert ours[name]["environment"].items() <= theirs[name]["environment"].items()
        assert on_gpu[name]["build"]["args"] == {"DEVICE": "cuda"}
        assert on_gpu[name]["volumes"] == theirs[name]["volumes"]


@pytest.mark.long
def test_prometheus_accepts_its_configuration():
    if not shutil.which("promtool"):
        pytest.skip("needs promtool")
    subprocess.run(["promtool", "check", "config", ROOT / "deploy/prometheus.yml"], check=True)


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_the_dockerfiles_install_steps_give_a_server_that_answers(tmp_path, tiny):
    """As for DEVICE=cuda, so torch comes from wherever pip finds it."""
    context, source, venv = tmp_path / "context", tmp_path / "source", tmp_path / "venv"
    context.mkdir()
    source.mkdir()
    for name in re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()):
        if (ROOT / name).is_dir():
            ignored = shutil.ignore_patterns("__pycache__", "*.so")
            shutil.copytree(ROOT / name, context / name, ignore=ignored)
        else:
            shutil.copy(ROOT / name, context)
    paths = [str(venv / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= {"VIRTUAL_ENV": str(venv), "PATH": os.pathsep.join(paths), "DEVICE": "cuda"}
    for stage, keyword, text in instructions():
        if (stage, keyword) == ("build", "COPY"):
            subprocess.run(["cp", "-r", *text.split()[:-1], source], cwd=context, check=True)
        elif (stage, keyword) == ("build", "RUN"):
            subprocess.run(text, shell=True, cwd=source, env=env, check=True)

    shutil.rmtree(source)
    (tmp_path / "cat.png").write_bytes(picture(1))
    ask = ["ask", "What is it?", "cat.png", f"--model={tiny}", "--max-tokens=8"]
    run = subprocess.run(
        [venv / "bin/splitserve", *ask], cwd=tmp_path, env=env, capture_output=True
    )
    assert run.returncode == 0 and run.stdout.strip(), run.stderr
