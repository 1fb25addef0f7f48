"""Turns a line of text into a transformer's inputs."""

import hashlib
from dataclasses import dataclass
from functools import lru_cache
from types import ModuleType
from typing import Any

import numpy as np

from shoal.backends.host.hooks import Prepared
from shoal.extras import import_extra
from shoal.graph.errors import InputError
from shoal.graph.ir import Tensor

TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


@dataclass(frozen=True)
class TextEncoder:
    """Its context is the number of tokens that are not padding."""

    definition: str  # a tokenizer.json, which travels with the job
    tensors: tuple[Tensor, ...]
    max_tokens: int
    pad_id: int = 0
    prompt: str = ""
    lowercase: bool = False

    def __call__(self, item: str | bytes) -> Prepared:
        try:
            text = self.prompt + (item if isinstance(item, str) else item.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise InputError("the file is not UTF-8 text") from error
        truncation = library().Truncation(max_length=self.max_tokens)
        encoding = compiled(self.definition).encode(
            text.lower() if self.lowercase else text, padding=None, truncation=truncation
        )
        count = len(encoding.ids)
        values = (encoding.ids, encoding.attention_mask, encoding.type_ids)
        inputs = []
        for tensor in self.tensors:
            which = TOKEN_INPUTS.index(tensor.name)
            padding = self.pad_id if which == 0 else 0
            inputs.append(np.full((1, tensor.shape[1] or count), padding, tensor.dtype))
            inputs[-1][0, :count] = values[which]
        return Prepared(inputs, count)

    def __str__(self) -> str:
        digest = hashlib.sha256(self.definition.encode()).hexdigest()[:12]
        prompt = f", after {self.prompt!r}" if self.prompt else ""
        case = ", in lower case" if self.lowercase else ""
        return f"the first {self.max_tokens:,} tokens{prompt}{case} (tokenizer {digest})"


def library() -> ModuleType:
    return import_extra("tokenizers", "text", "a text model")


@lru_cache(maxsize=4)
def compiled(definition: str) -> Any:
    return library().Tokenizer.from_str(definition).compile()
