"""Reads a Hugging Face folder's tokenizer, and the pooling that sentence-transformers stores."""

import json
from typing import Any

from shoal.graph.errors import ModelError
from shoal.graph.model import Model
from shoal.jobs.families.config import Config, Folder
from shoal.jobs.postprocess.embedding import POOLINGS
from shoal.jobs.preprocess.tokenizer import TOKEN_INPUTS, TextEncoder, compiled, library

MAX_TOKENS = 512  # where no file says
# Older files have one flag for each pooling.
POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def takes_text(model: Model) -> bool:
    names = [tensor.name for tensor in model.inputs if tensor.rank == 2]
    return "input_ids" in names and len(set(names) & set(TOKEN_INPUTS)) == len(model.inputs)


def encoder(model: Model, folder: Folder, config: Config) -> TextEncoder:
    tokenizer = folder.config("tokenizer_config.json")
    sentences = folder.config("sentence_bert_config.json")
    definition = folder.text("tokenizer.json") or _word_pieces(folder, tokenizer)
    library()  # a missing extra is no damage
    try:
        compiled(definition)
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"its tokenizer is damaged: {error}") from error
    positions = config.number("max_position_embeddings", MAX_TOKENS, -1)
    # RoBERTa and its relatives count positions from 2.
    positions -= 2 * (positions % 128 == 2)
    limit = sentences.number("max_seq_length", tokenizer.number("model_max_length", 1e30, 3), 3)
    fixed = (tensor.shape[1] for tensor in model.inputs)
    return TextEncoder(
        definition,
        model.inputs,
        int(min(limit, positions if positions > 0 else MAX_TOKENS, *filter(None, fixed))),
        int(config.number("pad_token_id", 0, -1)),
        _prompt(folder),
        sentences.flag("do_lower_case"),
    )


def _prompt(folder: Folder) -> str:
    config = folder.config("config_sentence_transformers.json")
    return config.section("prompts").text(config.text("default_prompt_name"))


def _word_pieces(folder: Folder, config: Config) -> str:
    """The tokenizer.json that BERT's vocab.txt stands for."""
    lines = (folder.text("vocab.txt") or "").removesuffix("\n").split("\n")
    vocabulary = {token: index for index, token in enumerate(lines)}
    if not {"[CLS]", "[SEP]", "[UNK]"} <= vocabulary.keys():
        raise ModelError("it takes text, but its folder has no tokenizer.json")
    special = [t for t in ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]") if t in vocabulary]
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    lowercase = config.flag("do_lower_case", True)
    definition: dict[str, Any] = {
        "version": "1.0",
        "added_tokens": [
            {"id": vocabulary[token], "content": token, "special": True, **plain}
            for token in special
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.flag("tokenize_chinese_chars", True),
            "strip_accents": config.flag("strip_accents", lowercase),
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": {
            "type": "BertProcessing",
            "sep": ["[SEP]", vocabulary["[SEP]"]],
            "cls": ["[CLS]", vocabulary["[CLS]"]],
        },
        "model": {
            "type": "WordPiece",
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }
    return json.dumps(definition)


def pooling(folder: Folder) -> tuple[tuple[str, ...], bool]:
    """How tokens become one vector, and whether that is scaled to unit length."""
    listed = folder.json("modules.json", [])
    if not isinstance(listed, list):
        raise ModelError("modules.json is damaged: it is not a list")
    modules = [Config(entry, "modules.json").text("type").rpartition(".")[2] for entry in listed]
    if others := set(modules) - {"Transformer", "Pooling", "Normalize"}:
        raise ModelError(
            f"modules.json has a {min(others)} step, which the model leaves out: export it with "
            "a sentence_embedding output"
        )
    config = folder.config("1_Pooling/config.json")  # not the path in modules.json, which is data
    if "Pooling" in modules and not config.values:
        raise ModelError("modules.json has a Pooling step, but 1_Pooling/config.json is missing")
    if _prompt(folder) and not config.flag("include_prompt", True):
        raise config.wrong("include_prompt", "true: Shoal pools a prompt's tokens too")
    given = config.values.get("pooling_mode") or [
        name for key, name in POOLING_FLAGS.items() if config.flag(f"pooling_mode_{key}")
    ]
    names = given if isinstance(given, list) else [given]
    if not all(isinstance(name, str) and name in POOLINGS for name in names):
        raise config.wrong("pooling_mode", f"one of {', '.join(POOLINGS)}")
    return tuple(names or ["mean"]), "Normalize" in modules
