"""The steps by which `shoal run` would turn one file into a row."""

from base64 import b64encode
from typing import NamedTuple

from shoal.graph.errors import InputError
from shoal.graph.model import Model
from shoal.jobs.families.recognition import describe
from shoal.jobs.options import JobOptions
from shoal.jobs.postprocess.tasks import Answer, Task
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.preprocessor_choice import choose_preprocessor
from shoal.jobs.sinks.formats import to_json, utf8
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import FileSource
from shoal.jobs.task_choice import TaskChooser
from shoal.wording import Notify


class Steps(NamedTuple):
    preprocess: Preprocessor
    task: Task


def choose_steps(model: Model, options: JobOptions, notify: Notify) -> Steps:
    if model.is_stateful:
        raise InputError("the model keeps state between calls: send its tensors in sequences")
    described = describe(model, options, notify, arrays=False)
    tasks, files = TaskChooser(model, described, options, notify), Inputs([FileSource([])])
    preprocess = choose_preprocessor(
        model, described, files, options, classifier=tasks.scores is not None, notify=notify
    )
    return Steps(preprocess, tasks.task(".jsonl"))


def choose_task(model: Model, options: JobOptions) -> Task:
    """For inputs that the client has made, so the model need not say how to make them."""
    described = describe(model, options, lambda line: None, arrays=False)
    return TaskChooser(model, described, options, lambda line: None).task(".jsonl")


def encode_row(id: str | None, answer: Answer) -> bytes:
    """A line of JSON. A mask, which a job would write beside its results, is a data URL."""
    masks = {
        file.field: f"data:image/png;base64,{b64encode(file.data).decode()}"
        for file in answer.files
    }
    named = {} if id is None else {"id": id}
    return utf8(to_json(named | masks | answer.fields) + "\n")
