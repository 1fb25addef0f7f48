"""Small Hugging Face and timm folders, all named `model`."""

import json

import numpy as np

from support.jobs import write
from support.onnx_models import parse

CLASSIFIER = {
    "model_type": "vit",
    "architectures": ["ViTForImageClassification"],
    "id2label": {"2": "blue", "0": "red", "1": "green"},
}
PROCESSOR = {"image_processor_type": "ViTImageProcessor", "size": {"height": 8, "width": 8}}
MEAN_COLOUR = "pooled = GlobalAveragePool(x) logits = Flatten(pooled)"


def save_configs(**configs):
    for name, values in configs.items():
        write(f"model/{name}.json", values if isinstance(values, str) else json.dumps(values))


def save_network(body=MEAN_COLOUR, outputs="logits", file="model.onnx", size=(8, 8), **options):
    """It takes a photo, unless it is given other `inputs`."""
    options.setdefault("inputs", {"x": np.zeros((1, 3, *size), np.float32)})
    return write(f"model/{file}", parse(body, outputs=outputs, **options).SerializeToString())


def save_classifier(file="model.onnx"):
    """Its scores are the photo's mean red, green and blue, from -1 to 1."""
    save_configs(config=CLASSIFIER, preprocessor_config=PROCESSOR)
    return save_network(file=file)


def softmax(scores):
    return np.exp(scores) / np.exp(scores).sum()
