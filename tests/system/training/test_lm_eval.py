"""lm-eval itself, as docs/training.md runs it. Put `lm_eval` on the PATH, from its own venv."""

import json
import os
import shutil
import subprocess

import pytest

from tests.support.servers import serve

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(not shutil.which("lm_eval"), reason="lm_eval is not installed"),
]

MODEL = "ibm-granite/granite-4.0-350m"
SUMS = [(a, b) for a in (2, 7, 13, 38) for b in (1, 4, 9, 26, 55)]
TASKS = {
    "pick": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 8},
        "filter_list": [
            {
                "name": "bare",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder):
    rows = [
        {
            "question": f"{a} + {b} =",
            "answer": str(a + b),
            "choices": [str(a + b + other - place % 4) for other in range(4)],
            "label": place % 4,
        }
        for place, (a, b) in enumerate(SUMS)
    ]
    (folder / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for name, task in TASKS.items():
        source = {"data_files": {"test": str(folder / "sums.jsonl")}}
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": source}
        common |= {"test_split": "test", "fewshot_split": "test", "doc_to_text": "question"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | task))  # JSON is YAML


def evaluate(server, folder, concurrency):
    """Each task's scores, and every response that they came from."""
    out = folder / str(concurrency)
    options = f"model={MODEL},base_url={server.http_url}/v1/completions,tokenizer_backend=remote"
    line = f"--model local-completions --model_args {options},num_concurrent={concurrency}"
    line += f" --tasks pick,write --num_fewshot 5 --include_path {folder} --log_samples -o {out}"
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run(["lm_eval", *line.split()], env=os.environ | offline, check=True)
    [results] = out.glob("*/results_*.json")
    responses = [
        json.loads(sample)["resps"]
        for samples in sorted(out.glob("*/samples_*.jsonl"))
        for sample in samples.read_text().splitlines()
    ]
    return json.loads(results.read_text())["results"], responses


def test_scores_are_the_same_at_any_concurrency(tmp_path):
    write_tasks(tmp_path)
    with serve(MODEL) as server:
        alone, together = (evaluate(server, tmp_path, concurrency) for concurrency in (1, 16))
    assert alone == together
    scores, responses = alone
    print(scores)
    assert len({json.dumps(each) for each in responses}) > len(SUMS) + 1
    assert scores["pick"]["acc,none"] > 0.25 and scores["write"]["exact_match,bare"] > 0
