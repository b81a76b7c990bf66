"""Prompts with media for each family, and what transformers' processors make of them.

The processors of the families with video need torchvision, so `record_references.py` runs them
elsewhere, and their results are read from `references.json`.
"""

import functools
import json
import re
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from tests.support.clips import clip, sound
from tests.support.families import FAMILIES
from tests.support.pictures import picture

REFERENCES = Path(__file__).with_name("references.json")
REAL_VIDEO_MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RECORDED = [name for name, kinds in FAMILIES.items() if "video" in kinds]

# Lossless, since what x264 loses differs from one machine to the next.
_MAKERS = {"image": picture, "video": functools.partial(clip, crf="0"), "audio": sound}


@dataclass(frozen=True)
class File:
    kind: str
    seed: int
    shape: tuple = ()  # the further arguments of its maker

    @functools.cache  # noqa: B019
    def data(self):
        return _MAKERS[self.kind](self.seed, *self.shape)


@dataclass(frozen=True)
class Case:
    parts: tuple[str | File, ...]
    options: dict = field(default_factory=dict)  # the request's mm_processor_kwargs
    saved: dict = field(default_factory=dict)  # to put in the video processor's config

    @property
    def files(self):
        return [part for part in self.parts if isinstance(part, File)]

    def conversation(self):
        content = [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": part.kind, part.kind: ""}
            for part in self.parts
        ]
        return [{"role": "user", "content": content}]


_ASK = "What is this?"
_PICTURE, _TALL = File("image", 1, ((150, 100),)), File("image", 2, ((260, 700),))
_VIDEO = File("video", 1, (17, 5, (150, 90)))
_LONG = File("video", 2, (261, 2, (40, 24)))
_BRIEF = File("video", 3, (7, Fraction(30000, 1001), (62, 150)))

_IMAGES = {"image": Case((_PICTURE, _ASK)), "two images": Case(("A:", _TALL, " and ", _PICTURE))}
_VIDEOS = {
    "video": Case((_VIDEO, _ASK)),
    "brief video": Case((_BRIEF, _ASK), {"num_frames": 5}),
    "video and image": Case(("See", _VIDEO, "and\n", _PICTURE, _ASK)),
}
_QWEN_VL = _IMAGES | _VIDEOS
_QWEN_VL |= {
    "long video": Case((_LONG, _ASK), {"fps": 0.07}),
    "few pixels": Case((_VIDEO, _TALL), {"min_pixels": 1000, "max_pixels": 9000}),
    "capped": Case((_VIDEO,), saved={"cap_pixels_per_frame": True, "max_video_tokens": 9}),
}
_INTERNVL = _IMAGES | _VIDEOS
_INTERNVL |= {
    "video and image": Case(("See", _PICTURE, "and\n", _VIDEO, _ASK)),  # in one tensor of pixels
    "long video": Case((_LONG, _ASK), {"fps": 0.07}),
}
CASES = {
    "smolvlm": _IMAGES
    | _VIDEOS
    | {
        "long video": Case((_LONG, _ASK)),
        "many frames": Case((_LONG,), {"num_frames": 121}),
    },
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": {name: _QWEN_VL[name] for name in ("video", "video and image")},
    "qwen3_5": {name: _QWEN_VL[name] for name in ("two images", "video", "video and image")},
    "qwen3_5_moe": {name: _QWEN_VL[name] for name in ("video", "video and image")},
    "internvl": _INTERNVL,
    "internvl-large": {name: _INTERNVL[name] for name in ("video", "video and image")},
    "gemma3": _IMAGES | {"pan and scan": Case((_TALL, _ASK), {"do_pan_and_scan": True})},
    "gemma4": _IMAGES,
    "gemma4-small": _IMAGES | {"more tokens": Case((_TALL, _ASK), {"max_soft_tokens": 140})},
    "llava": _IMAGES,
    "qwen2_audio": {
        "audio": Case((File("audio", 1, (1.37,)), _ASK)),
        "two clips": Case((File("audio", 2, (0.05,)), "and", File("audio", 3, (2.0,)))),
    },
    **{name: {"text": Case((_ASK * 12,))} for name, kinds in FAMILIES.items() if not kinds},
}
REAL_VIDEO_CASE = Case((_LONG, _ASK), {"num_frames": 2})


def processor_of(family):
    """Second recipes and those with experts have the plain form's. Qwen3.5 has Qwen3-VL's."""
    return family.partition("-")[0].removesuffix("_moe").replace("qwen3_5", "qwen3_vl")


@functools.cache
def recorded(family, case):
    return json.loads(REFERENCES.read_text())[f"{processor_of(family)}: {case}"]


def sample_of(values):
    """Enough of a tensor to tell another frame, size or order."""
    flat = np.asarray(values).ravel()
    return flat[np.arange(64) * 1_000_003 % len(flat)]


def abridged(text):
    return re.sub(r"(<[^<>]+>)\1+", lambda run: f"{run[1]}*{len(run[0]) // len(run[1])};", text)


def in_full(text):
    return re.sub(r"(<[^<>]+>)\*(\d+);", lambda run: run[1] * int(run[2]), text)
