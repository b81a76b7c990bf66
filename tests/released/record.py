"""Records a release's interface and files in a folder of its own, which the tests then hold us to.

    python -m tests.released.record

Run it on the commit that is released, and commit the folder. It is named after the version.
"""

import json
import pickle
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

import msgspec

import splitserve
from tests.released import interface
from tests.support import servers
from tests.support.pictures import drawing, picture
from tests.support.tiny_model import tiny_checkpoint

MODEL_NAME = "tiny"  # in place of a path on this machine
JOBS = {
    "requests.out.jsonl": ["requests.jsonl"],
    "scans.out.jsonl": ["--prompt=What?", '--body={"max_tokens": 2}', "--detail=low", "scans"],
}


def write_facts(path, facts):
    """JSON with one name on each line."""
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in facts.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_pickle(path):
    """Each record with its fields' names, which are also their values, and each error."""
    exports = (getattr(splitserve, name) for name in splitserve.__all__)
    classes = [each for each in exports if isinstance(each, type)]
    records = [
        (kind(**{name: name for name in kind.__struct_fields__}), kind.__struct_fields__)
        for kind in classes
        if issubclass(kind, msgspec.Struct)
    ]
    errors = [kind("A message.") for kind in classes if issubclass(kind, Exception)]
    path.write_bytes(pickle.dumps({"records": records, "errors": errors}))


def write_batches(folder, server):
    """A file of requests and a folder of media, each with an item that fails."""
    (folder / "scans").mkdir(parents=True)
    (folder / "scans/a.png").write_bytes(picture(0, (16, 16)))
    (folder / "scans/cut.png").write_bytes(picture(1, (16, 16))[:100])
    first, second = drawing(2, (16, 16)), drawing(3, (16, 16))
    first.save(folder / "scans/pages.pdf", save_all=True, append_images=[second])
    chat = {"messages": [{"role": "user", "content": "Café?"}], "max_tokens": 2, "temperature": 0.5}
    requests = [
        {"custom_id": "chat", "body": chat},
        {"custom_id": 7, "url": "/v1/completions", "body": {"prompt": "A", "max_tokens": 2}},
        {"custom_id": "refused", "body": chat | {"temperature": -1}},
    ]
    (folder / "requests.jsonl").write_text("".join(json.dumps(each) + "\n" for each in requests))
    for out, job in JOBS.items():
        done = servers.splitserve("batch", *job, out, "--server", server.grpc_address, cwd=folder)
        assert " 1 failed" in done.stderr, done.stderr
    write_facts(folder / "jobs.json", JOBS)


def record(folder):
    for part in (interface.exports, interface.commands, interface.protos):
        write_facts(folder / f"{part.__name__}.json", part())
    write_pickle(folder / "objects.pickle")
    model = tiny_checkpoint()
    with servers.start("encoder", model, "--grpc-port=0", "--http-port=0") as encoder:
        encoder.wait_until_listening()
        facts = interface.service(encoder, interface.paths_in("encoder_service"))
        write_facts(folder / "encoder.json", facts)
    with servers.serve(model, f"--served-model-name={MODEL_NAME}") as server:
        interface.wait_for_encoder(server)
        facts = interface.service(server, interface.paths_in("decoder_service"))
        write_facts(folder / "decoder.json", facts)
        write_batches(folder / "batch", server)


def main():
    folder = Path(__file__).with_name(version("splitserve"))
    if folder.exists():
        raise SystemExit(f"{folder} is recorded; raise the version, and run `make install`.")
    with tempfile.TemporaryDirectory() as draft:
        record(Path(draft))
        shutil.copytree(draft, folder)
    print(f"Recorded {Path(splitserve.__file__).parent} in {folder}.")


if __name__ == "__main__":
    main()
