"""The tiny model with the markers of each format for calls, and a template that writes it.

Its weights are random, so a `logit_bias` has to draw it to a marker.
"""

import json
import shutil

from splitserve import Tool

_CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
)
_THINK = "{% if m.reasoning %}<think>\n{{ m.reasoning }}\n</think>\n\n{% endif %}"
_NO_THINKING = "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
_TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, inner in v | dictsort %}"
    "{{ k }}:{{ value(inner) }}{{ '' if loop.last else ',' }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for inner in v %}"
    "{{ value(inner) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def _template(call, result=("", ""), reasoning="", between="", prompt="", macros=""):
    source = (
        f"{macros}<|im_start|>"
        "{% for tool in tools or () %}{{ tool.function | tojson }}\n{% endfor %}"
        "{% for m in messages %}{{ m.role }}:\n"
        f"{{% if m.role == 'tool' %}}{result[0]}{_CONTENT}{result[1]}"
        f"{{% else %}}{reasoning}{_CONTENT}{{% endif %}}"
        "{% for call in m.tool_calls or () %}{% set f = call.function %}"
        f"{{% if not loop.first %}}{between}{{% endif %}}{call}{{% endfor %}}"
        "<end_of_utterance>{% endfor %}"
        f"{{% if add_generation_prompt %}}assistant:\n{prompt}{{% endif %}}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # or Jinja would trim some


# By format: the markers, whether they are special tokens, and the template.
FORMATS = {
    "hermes": (
        (*_TAGS, *_RESULT_TAGS),
        False,
        _template(
            '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n'
            "</tool_call>",
            *(_RESULT_TAGS, _THINK, "\n", _NO_THINKING),
        ),
    ),
    # Its prompt opens the reasoning, and has no switch.
    "qwen3_xml": (
        (*_TAGS, *_RESULT_TAGS),
        False,
        _template(
            "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
            "<parameter={{ k }}>\n{{ v | tojson if v is iterable and v is not string else v }}"
            "\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            *(_RESULT_TAGS, _THINK, "\n", "<think>\n"),
        ),
    ),
    "gemma4": (
        (
            *("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'),
            *("<|tool_response>", "<tool_response|>"),
        ),
        True,
        _template(
            "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
            ("<|tool_response>", "<tool_response|>"),
            "{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}\n<channel|>{% endif %}",
            macros=_GEMMA_VALUE,
        ),
    ),
    "llama3_json": (
        ("<|python_tag|>", "<|eom_id|>"),
        True,
        _template('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
    ),
}


def tool_model(tiny, folder, form="hermes", without_tools=None):
    """The markers take the ids that pad the tiny model's vocabulary.

    `without_tools` is another template, for the requests that have none.
    """
    from tokenizers import AddedToken, Tokenizer

    markers, special, template = FORMATS[form]
    shutil.copytree(tiny, folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(it, special=special, normalized=False) for it in markers])
    tokenizer.save(str(folder / "tokenizer.json"))
    if without_tools:
        template = f"{{% if tools %}}{template}{{% else %}}{without_tools}{{% endif %}}"
    (folder / "chat_template.jinja").write_text(template)
    return folder


def token_ids(folder):
    """Of the added tokens, by their text."""
    added = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    return {token["content"]: token["id"] for token in added}


def tool(name, required=None, description=None, **properties):
    """By default, all of its parameters are required."""
    required = list(properties) if required is None else required
    schema = {"type": "object", "properties": properties, "required": required}
    return Tool(name, description, json.dumps(schema))
