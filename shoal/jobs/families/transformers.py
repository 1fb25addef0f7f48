"""A model that lies in a Hugging Face folder. `architectures` in config.json names its task."""

from dataclasses import replace

from shoal.graph.errors import ModelError
from shoal.graph.ir import Tensor
from shoal.graph.model import Model
from shoal.jobs.families import detr, image_processors, sound, text_models
from shoal.jobs.families.config import Config, Folder
from shoal.jobs.families.description import Description, activation, check_classes, shapes
from shoal.jobs.postprocess.embedding import Embed

ORIGIN = "its Hugging Face folder"
CONFIG = "config.json"
# By how the architecture's name ends. The first that matches counts.
TASKS = {
    "ForImageClassification": "classify",
    "ForImageClassificationWithTeacher": "classify",
    "ForSequenceClassification": "classify",
    "ForAudioClassification": "classify",
    "ForObjectDetection": "detect",
    "ForSemanticSegmentation": "segment",
    "LMHeadModel": None,
    "Model": "embed",
    "ModelWithProjection": "embed",
    "Encoder": "embed",
}
VECTORS = ("sentence_embedding", "image_embeds", "text_embeds")
TOKENS = ("last_hidden_state", "token_embeddings")


def recognises(model: Model) -> bool:
    folder = Folder(model)
    has_inputs = text_models.takes_text(model) or folder.find(image_processors.FILE)
    return bool(has_inputs) and folder.mentions(CONFIG, "architectures", "transformers_version")


def describe(model: Model) -> Description:
    folder = Folder(model)
    config = folder.config(CONFIG)
    if text_models.takes_text(model):
        described = Description(text=text_models.encoder(model, folder, config))
    elif image_processors.takes_photos(model, folder):
        described = Description(photo=image_processors.photo_input(model, folder, config))
    elif sound.waveform_input(model) and folder.mentions(image_processors.FILE, "sampling_rate"):
        described = Description()
    else:
        return Description()  # a spectrogram, say
    architecture = next(iter(config.labels("architectures")), None) or "Model"
    task = next((task for end, task in TASKS.items() if architecture.endswith(end)), None)
    names = {tensor.name for tensor in model.outputs}
    if names & {*VECTORS, *TOKENS} and "logits" not in names:  # exported without its last layer
        task = "embed"
    elif task == "embed" and "logits" in names:  # a last layer that the config does not name
        task = None
    described = replace(described, family="transformers", origin=ORIGIN, task=task)
    if task is None:
        return described
    if task == "embed":
        return replace(described, embedding=_embedding(model, folder, config, described))
    labels = config.labels("id2label")
    if task == "detect":
        return replace(described, labels=labels, decoder=detr.decoder(model, config, labels))
    scores = _output(model, ("logits",), (2,) if task == "classify" else (4,), architecture)
    check_classes(labels, scores, 1, CONFIG)
    described = replace(described, labels=labels, output=scores)
    return described if task == "segment" else _with_activation(model, described, scores, config)


def _with_activation(
    model: Model, described: Description, scores: Tensor, config: Config
) -> Description:
    problem = config.text("problem_type")
    if problem == "regression":
        return described
    is_sigmoid = scores.shape[1] == 1 or problem == "multi_label_classification"
    return replace(
        described, activation=activation(model, scores, "sigmoid" if is_sigmoid else "softmax")
    )


def _embedding(model: Model, folder: Folder, config: Config, described: Description) -> Embed:
    by_name = {tensor.name: tensor for tensor in model.outputs}
    for name in (*VECTORS, *(["pooler_output"] if described.photo else [])):
        if name in by_name:
            return Embed(by_name[name])
    tensor = _output(model, TOKENS, (2, 3, 4), "an encoder")
    if tensor.rank == 2:
        return Embed(tensor)
    if described.text:
        return Embed(tensor, *text_models.pooling(folder))
    if not described.photo:  # sound
        return Embed(tensor, ("mean",))
    # A convolutional network has no class token, and neither has Swin or SigLIP.
    kind = config.text("model_type")
    averages = tensor.rank == 4 or kind.startswith(("swin", "siglip"))
    return Embed(tensor, ("mean" if averages else "cls",))


def _output(model: Model, names: tuple[str, ...], ranks: tuple[int, ...], kind: str) -> Tensor:
    tensor = next((t for t in model.outputs if t.name in names), model.outputs[0])
    if tensor.rank not in ranks:
        raise ModelError(f"{CONFIG} says {kind}, but the outputs are {shapes(model.outputs)}")
    return tensor
