"""The task that gives one vector for each item."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from shoal.graph.ir import Array, Tensor
from shoal.jobs.postprocess.tasks import Answer, Outputs, Task, real, without_nan

# From [tokens, features] to [features], by the names that sentence-transformers gives them.
POOLINGS: dict[str, Callable[[Array], Array]] = {
    "cls": lambda tokens: tokens[0],
    "max": lambda tokens: tokens.max(axis=0),
    "mean": lambda tokens: tokens.mean(axis=0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(axis=0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, 0, np.arange(1, len(tokens) + 1)),
    "lasttoken": lambda tokens: tokens[-1],
}


@dataclass(frozen=True)
class Embed(Task):
    tensor: Tensor  # one vector; or [1, tokens, features]; or [1, features, height, width]
    pooling: tuple[str, ...] = ()  # several are joined end to end
    normalize: bool = False
    name: str = "embed"

    def __call__(self, outputs: Outputs, context: Any) -> Answer:
        values = real(self.tensor, outputs).astype(np.float32)
        if self.pooling:
            tokens = values[0] if values.ndim == 3 else values.reshape(values.shape[1], -1).T
            tokens = tokens[:context] if isinstance(context, int) else tokens  # less the padding
            values = np.concatenate([POOLINGS[name](tokens) for name in self.pooling])
        vector = without_nan(values.ravel().astype(np.float32), "features")
        if self.normalize:
            vector /= max(float(np.linalg.norm(vector)), 1e-12)
        return Answer({"embedding": vector})

    def __str__(self) -> str:
        pooled = f", pooled by {' and '.join(self.pooling)}" if self.pooling else ""
        return f"{self.tensor.name}{pooled}{', at unit length' * self.normalize}"
