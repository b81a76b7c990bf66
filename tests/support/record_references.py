"""Records what transformers' processors make of the cases whose families take video.

They need torchvision, which does not import beside this project's torch. From its root:

    python -m venv /tmp/references
    /tmp/references/bin/pip install torch==2.14.1 torchvision==0.29.1 transformers av num2words
    /tmp/references/bin/python -m tests.support.record_references
"""

import io
import json
import tempfile
from importlib.metadata import version

from PIL import Image
from transformers import AutoProcessor
from transformers.video_utils import load_video

from tests.support import media_cases
from tests.support.families import seeded_checkpoint


def decoded(data):
    """Every frame, and the metadata, by transformers' own reader."""
    with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
        file.write(data)
        file.flush()
        return load_video(file.name, backend="pyav")


def record(processor, case):
    pixels = {key: value for key, value in case.options.items() if key.endswith("_pixels")}
    size = pixels and {
        "size": {"shortest_edge": pixels["min_pixels"], "longest_edge": pixels["max_pixels"]}
    }
    given = {}
    if images := [Image.open(io.BytesIO(f.data())) for f in case.files if f.kind == "image"]:
        given |= {"images": [images], "images_kwargs": dict(size)}
    if videos := [decoded(file.data()) for file in case.files if file.kind == "video"]:
        sampling = {key: value for key, value in case.options.items() if key not in pixels}
        if "Qwen" in type(processor).__name__:  # Qwen2-VL's has no rate of its own
            sampling = {"fps": None if "num_frames" in sampling else 2} | sampling
        if "InternVL" in type(processor).__name__:  # nor has this one
            sampling = sampling or {"num_frames": 8}
        frames, metadata = map(list, zip(*videos, strict=True))
        sampling |= {"do_sample_frames": True, "video_metadata": metadata}
        given |= {"videos": frames, "videos_kwargs": sampling | size | case.saved}
    text = processor.apply_chat_template(case.conversation(), add_generation_prompt=True)
    output = processor(text=text, return_tensors="pt", **given)

    [ids] = output["input_ids"].tolist()
    text = processor.tokenizer.decode(ids)
    assert processor.tokenizer(text).input_ids == ids
    entry = {"text": media_cases.abridged(text)}
    for key, value in output.items():
        if key.startswith("pixel_values"):
            sample = media_cases.sample_of(value).tolist()
            entry[key] = {"shape": list(value.shape), "sample": [round(x, 3) for x in sample]}
        elif "grid" in key:
            entry[key] = value.tolist()
    return entry


def main():
    entries = {"versions": {name: version(name) for name in ("torchvision", "transformers", "av")}}
    for family in dict.fromkeys(map(media_cases.processor_of, media_cases.RECORDED)):
        processor = AutoProcessor.from_pretrained(seeded_checkpoint(family))
        for name, case in media_cases.CASES[family].items():
            entries[f"{family}: {name}"] = record(processor, case)
    real = AutoProcessor.from_pretrained(media_cases.REAL_VIDEO_MODEL)
    entries["real: video"] = record(real, media_cases.REAL_VIDEO_CASE)
    lines = (f"{json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
    media_cases.REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
