"""Small tokenizers of each family's kind, with chat templates of the published ones' shape."""

import json
from dataclasses import dataclass, field

from tests.support.tiny_model import CONTROL_TOKENS, CORPUS

_CORPUS = [
    CORPUS,
    "You are provided the following series of two frames from a 0:00:02 [H:MM:SS] video.\n",
    "\nFrame from 00:00:<0.5 seconds> system user assistant model USER: ASSISTANT: Audio 1",
] * 2

_PARTS = (
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}MEDIA{% endif %}"
    "{% endfor %}{% endif %}"
)


def _chatml(media=""):
    return (
        "{% for message in messages %}<|im_start|>{{ message.role }}\n"
        + _PARTS.replace("MEDIA", media)
        + "<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@dataclass(frozen=True)
class Vocabulary:
    tokenizer_class: str
    controls: tuple[str, ...]
    template: str
    roles: dict[str, str]
    sentencepiece: bool = False
    settings: dict = field(default_factory=dict)

    def save(self, folder):
        """Write the tokenizer's files as the hub has them, and return the tokenizer."""
        tokenizer = _sentencepiece(self) if self.sentencepiece else _byte_level()
        tokenizer.add_special_tokens(list(self.controls))
        tokenizer.save(str(folder / "tokenizer.json"))
        config = {"tokenizer_class": self.tokenizer_class, "chat_template": self.template}
        config |= self.roles | self.settings
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
        return tokenizer


def _byte_level():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=560, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(_CORPUS, trainer)
    return bpe


def _sentencepiece(vocabulary):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bpe = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    bpe.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    first = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=520, special_tokens=first, show_progress=False)
    bpe.train_from_iterator(_CORPUS, trainer)
    # The trainer can reserve places only for control tokens, which the bytes are not.
    bpe = Tokenizer.from_str(json.dumps(json.loads(bpe.to_str()) | {"added_tokens": []}))
    bpe.decoder = decoders.Sequence(
        [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    bpe.add_special_tokens(["<unk>", *vocabulary.controls])
    start = vocabulary.roles["bos_token"]
    bpe.post_processor = processors.TemplateProcessing(
        single=f"{start} $A", special_tokens=[(start, bpe.token_to_id(start))]
    )
    return bpe


_CHATML = ("<|endoftext|>", "<|im_start|>", "<|im_end|>")
_CHATML_ROLES = {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}

SMOLLM = Vocabulary("GPT2Tokenizer", _CHATML, _chatml(), _CHATML_ROLES)
QWEN = Vocabulary("Qwen2Tokenizer", _CHATML, _chatml(), _CHATML_ROLES)
QWEN_VL = Vocabulary(
    "Qwen2Tokenizer",
    (*_CHATML, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    _chatml("{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>"),
    _CHATML_ROLES,
)
QWEN_AUDIO = Vocabulary(
    "Qwen2Tokenizer",
    (*_CHATML, "<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"),
    _chatml("{% elif 'audio' in part %}Audio: <|audio_bos|><|AUDIO|><|audio_eos|>\n"),
    _CHATML_ROLES,
)
_INTERNVL_MEDIA = {
    "start_image_token": "<img>",
    "end_image_token": "</img>",
    "context_image_token": "<IMG_CONTEXT>",
    "video_token": "<video>",
}
INTERNVL = Vocabulary(
    "Qwen2Tokenizer",
    (*_CHATML, *_INTERNVL_MEDIA.values()),
    _chatml("{% elif part.type == 'image' %}<IMG_CONTEXT>\n{% else %}<video>\n"),
    _CHATML_ROLES,
    settings={"extra_special_tokens": _INTERNVL_MEDIA, **_INTERNVL_MEDIA},
)
# As published, it knows no video: the processor brings a template of its own for those.
SMOLVLM = Vocabulary(
    "GPT2Tokenizer",
    tuple(CONTROL_TOKENS),
    "<|im_start|>{% for message in messages %}{{ message.role | capitalize }}"
    "{{ ':' if message.content[0].type == 'image' else ': ' }}"
    + _PARTS.replace("MEDIA", "{% elif part.type == 'image' %}<image>")
    + "<end_of_utterance>\n{% endfor %}{% if add_generation_prompt %}Assistant:{% endif %}",
    {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"},
)
_GEMMA_IMAGE = {
    "boi_token": "<start_of_image>",
    "eoi_token": "<end_of_image>",
    "image_token": "<image_soft_token>",
}
GEMMA = Vocabulary(
    "GemmaTokenizer",
    (
        *("<pad>", "<eos>", "<bos>", "<mask>", "<start_of_turn>", "<end_of_turn>"),
        *_GEMMA_IMAGE.values(),
    ),
    "{{ bos_token }}{% for message in messages %}<start_of_turn>{{ message.role }}\n"
    + _PARTS.replace("MEDIA", "{% else %}<start_of_image>")
    + "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
    {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>"},
    sentencepiece=True,
    settings={"add_bos_token": True, "extra_special_tokens": _GEMMA_IMAGE, **_GEMMA_IMAGE},
)
_GEMMA_4_MEDIA = {
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "image_token": "<|image|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "audio_token": "<|audio|>",
}
GEMMA_4 = Vocabulary(
    "GemmaTokenizer",
    (
        *("<pad>", "<eos>", "<bos>", "<mask>", "<|turn>", "<turn|>", "<|video|>"),
        *_GEMMA_4_MEDIA.values(),
    ),
    "{{ bos_token }}{% for message in messages %}<|turn>{{ message.role }}\n"
    + _PARTS.replace("MEDIA", "{% else %}<|{{ part.type }}|>")
    + "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}",
    GEMMA.roles,
    sentencepiece=True,
    settings={"extra_special_tokens": _GEMMA_4_MEDIA, **_GEMMA_4_MEDIA},
)
# It writes a message's pictures first, wherever they stand, and leaves the start token out.
LLAVA = Vocabulary(
    "LlamaTokenizer",
    ("<s>", "</s>", "<image>", "<pad>"),
    "{% for message in messages %}{{ message.role | upper }}: "
    "{% for part in message.content if part.type == 'image' %}<image>\n{% endfor %}"
    "{% for part in message.content if part.type == 'text' %}{{ part.text }} {% endfor %}"
    "{% endfor %}{% if add_generation_prompt %}ASSISTANT:{% endif %}",
    {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"},
    sentencepiece=True,
    settings={"add_bos_token": True, "legacy": False},
)
