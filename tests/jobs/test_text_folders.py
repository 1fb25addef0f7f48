"""Hugging Face folders of models that take text."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

import shoal
from shoal import InputError, ModelError

from support.folders import save_configs, save_network, softmax
from support.jobs import job, rows, write
from support.onnx_models import floats

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "cat", "##s", "sleep", "cafe"]
TABLE = floats(len(WORDS), 2)
LINES = {"A cat": [2, 4, 5, 3], "Cats sleep! Café": [2, 5, 6, 7, 1, 8, 3]}
ENCODER = {"architectures": ["BertModel"]}
POOLED = [{"type": f"sentence_transformers.models.{step}"} for step in ("Transformer", "Pooling")]


def save_encoder(then="", output="last_hidden_state", length=None):
    """Each token's state is its row of the table, or 1 more where the mask says padding."""
    tokens = np.zeros((1, length or 1), np.int64)
    save_network(
        "rows = Gather(table, input_ids) real = Cast<to=1>(attention_mask) gap = Sub(one, real) "
        f"each = Unsqueeze(gap, last) last_hidden_state = Add(rows, each) {then}",
        output,
        inputs={"attention_mask": tokens, "input_ids": tokens},
        dynamic=() if length else (1,),
        table=TABLE,
        one=1.0,
        last=[2],
        middle=[1],
    )


@pytest.fixture(autouse=True)
def _folder():
    write("lines.txt", "\n".join(LINES))
    write("model/vocab.txt", "\n".join(WORDS) + "\n")
    save_configs(config=ENCODER)
    save_encoder()


def embeddings():
    job("model", "lines.txt")
    return np.array([row["embedding"] for row in rows()])


def test_a_column_of_text_is_embedded_as_lines_are():
    job("model", write("t.csv", "\n".join(["text", *LINES])), "o.npy", column="text")
    assert np.load("o.npy") == means(*LINES.values())


def means(*lines):
    return pytest.approx(np.array([TABLE[ids].mean(0) for ids in lines]), abs=1e-5)


@pytest.mark.parametrize("length", [None, 12])
def test_tokens_are_averaged_without_their_padding(length):
    save_encoder(length=length)
    assert embeddings() == means(*LINES.values())


@pytest.mark.parametrize(
    ("config", "pool"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda t: t[0]),
        ({"pooling_mode": ["max", "lasttoken"]}, lambda t: np.r_[t.max(0), t[-1]]),
        ({"pooling_mode": "weightedmean"}, lambda t: np.arange(1, len(t) + 1) @ t),
    ],
)
def test_the_folders_pooling_and_normalising_are_used(config, pool):
    save_configs(modules=[*POOLED, {"type": "Normalize"}], **{"1_Pooling/config": config})
    vectors = np.array([pool(TABLE[ids]) for ids in LINES.values()])
    expected = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert embeddings() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "configs",
    [
        {"sentence_bert_config": {"max_seq_length": 4}},
        {"tokenizer_config": {"model_max_length": 4}},
        {"config": ENCODER | {"max_position_embeddings": 4}},
    ],
)
def test_a_long_line_is_cut_and_keeps_its_last_mark(configs):
    save_configs(**configs)
    assert embeddings() == means([2, 4, 5, 3], [2, 5, 6, 3])


def test_the_default_prompt_comes_first():
    prompts = {"prompts": {"query": "sleep "}, "default_prompt_name": "query"}
    save_configs(config_sentence_transformers=prompts)
    assert embeddings() == means(*([2, 7, *ids[1:]] for ids in LINES.values()))


def test_each_file_of_a_folder_is_a_text():
    write("in/a.md", "A\ncat")
    write("in/b.md", b"\xff\xfe\xfd")
    job("model", "in")
    text, binary = rows()
    assert np.array([text["embedding"]]) == means(LINES["A cat"])
    assert "not UTF-8" in binary["error"]


def test_a_classifier_runs_on_actors(embedded_ray):
    config = {"architectures": ["BertForSequenceClassification"], "id2label": ["no", "yes"]}
    save_configs(config=config)
    save_encoder("logits = ReduceSum<keepdims=0>(last_hidden_state, middle)", "logits")
    shoal.run_job("model", "lines.txt", "out.jsonl", backends=["CpuRef"])
    for row, ids in zip(rows(), LINES.values(), strict=True):
        expected = dict(zip(["no", "yes"], softmax(TABLE[ids].sum(0)), strict=True))
        assert {top["label"]: top["score"] for top in row["top"]} == pytest.approx(expected, 1e-4)


def test_another_vocabulary_is_another_job():
    job("model", "lines.txt", limit=1)
    write("model/vocab.txt", "\n".join(reversed(WORDS)))
    with pytest.raises(InputError, match="the text that is read"):
        job("model", "lines.txt")


@pytest.mark.parametrize(
    ("configs", "cause"),
    [
        ({"tokenizer": "{"}, "its tokenizer is damaged"),
        ({"tokenizer_config": {"model_max_length": "long"}}, "model_max_length is 'long'"),
        ({"modules": {}}, "modules.json is damaged"),
        ({"modules": POOLED}, "1_Pooling/config.json is missing"),
        ({"modules": [{"type": "models.Dense"}]}, "has a Dense step"),
        ({"1_Pooling/config": {"pooling_mode": "median"}}, "pooling_mode is 'median'"),
        (
            {
                "1_Pooling/config": {"include_prompt": False},
                "config_sentence_transformers": {"prompts": {"a": "a"}, "default_prompt_name": "a"},
            },
            "include_prompt is False",
        ),
    ],
)
def test_an_unusable_config_is_one_line(configs, cause):
    save_configs(**configs)
    with pytest.raises(ModelError, match=cause) as refusal:
        job("model", "lines.txt")
    assert "\n" not in str(refusal.value)


def test_only_text_needs_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(InputError, match=r"pip install 'shoal\[text\]'"):
        job("model", "lines.txt")

    save_encoder("logits = ReduceSum<keepdims=0>(last_hidden_state, middle)", "logits")
    np.savez("in.npz", input_ids=[[[5]]], attention_mask=[[[1]]])
    job("model", "in.npz", task="classify")
    assert json.loads(Path("out.jsonl").read_text())["top"][0]["index"] == TABLE[5].argmax()
