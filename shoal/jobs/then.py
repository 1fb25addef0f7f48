"""--then: a second model on what each of a detector's boxes holds.

It gets the very JPEG that --crops writes, so its answers are those of a job over that folder.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from shoal.backends.host.failures import Failure
from shoal.backends.host.hooks import FanOut
from shoal.graph.errors import InputError, ItemError
from shoal.graph.model import Model
from shoal.jobs.families.recognition import describe
from shoal.jobs.options import JobOptions, flag
from shoal.jobs.postprocess.tasks import Answer, Segment, Task
from shoal.jobs.preprocess.preprocessor import Preprocessor
from shoal.jobs.preprocessor_choice import choose_preprocessor
from shoal.jobs.sources.inputs import Inputs
from shoal.jobs.sources.items import FileSource
from shoal.jobs.task_choice import TaskChooser
from shoal.scheduler.plan import Route
from shoal.wording import Notify

# Of a job's options, those that mean something for a crop.
OWN_OPTIONS = (
    *("task", "decoder", "top_k", "labels", "softmax", "sigmoid", "min_score", "iou", "classes"),
    *("max_boxes", "output", "mean", "std", "bgr", "resize", "crop_fraction"),
    *("preprocess", "postprocess", "backends"),
)
SHARED_OPTIONS = ("top_k", "softmax", "sigmoid")  # a detector has no use for them

Placed = list[tuple[dict[str, Any], Answer]]


@dataclass(frozen=True)
class Then:
    model: Model
    options: JobOptions
    backends: str | Sequence[str] | None
    preprocessor: Preprocessor
    task: Task

    @classmethod
    def choose(cls, model: Model, given: Mapping[str, Any], notify: Notify) -> "Then":
        if unknown := [name for name in given if name not in OWN_OPTIONS]:
            raise InputError(f"{flag(unknown[0])} is not among the --then-options")

        def tell(line: str) -> None:
            notify(f"then, {line}")

        try:
            if model.is_stateful:
                raise InputError("it keeps state between calls, but crops are no sequence")
            options = JobOptions(**{n: value for n, value in given.items() if n != "backends"})
            described = describe(model, options, tell, arrays=False)
            tasks, files = TaskChooser(model, described, options, tell), Inputs([FileSource([])])
            preprocessor = choose_preprocessor(
                model, described, files, options, classifier=tasks.scores is not None, notify=tell
            )
            task = tasks.task(".csv")  # for which one vector is scores
            if isinstance(task, Segment) or preprocessor.yields or preprocessor.encoder:
                raise InputError("it must give each crop one answer, and no mask")
        except InputError as error:
            raise InputError(f"--then {model.name}: {error} (see --then-options)") from error
        return cls(model, options, given.get("backends"), preprocessor, task)

    def added(
        self, results: Iterable[tuple[Placed, Route]], map: Callable[..., Generator[Any]]
    ) -> Generator[tuple[Placed, Route]]:
        """The detector's results, with an answer in each box. `map` is the second network's."""
        waiting = deque[tuple[Placed, Route]]()

        def crops() -> Iterator[list[tuple[tuple[int, int | None], bytes]]]:
            for placed, route in results:
                waiting.append((placed, route))
                files = ((row, f) for row, (_, answer) in enumerate(placed) for f in answer.files)
                yield [((row, file.box), file.data) for row, file in files if file.field == "crop"]

        split = FanOut(partial(_prepared, self.preprocessor), self.model.inputs)
        with closing(map(crops(), preprocess=split, postprocess=self.task)) as answers:
            for made, second_route in answers:
                placed, route = waiting.popleft()
                yield _merged(placed, made), (*route, *second_route) if made else route


def _prepared(
    preprocessor: Preprocessor, crops: Iterable[tuple[Any, bytes]]
) -> Iterator[tuple[Any, Any]]:
    for label, data in crops:
        try:
            yield label, preprocessor(data)
        except InputError as error:
            yield label, error


def _merged(placed: Placed, made: ItemError | list[tuple[Any, Answer | Failure]]) -> Placed:
    """A row with a box that has no answer is an error row, so that it can be run again."""
    causes: dict[int | None, str] = {None: str(made)} if isinstance(made, ItemError) else {}
    for label, answer in () if isinstance(made, ItemError) else made:
        if isinstance(answer, Failure):
            causes.setdefault(label and label[0], answer.message)
        else:
            row, box = label
            placed[row][1].fields["boxes"][box]["then"] = answer.fields
    for row, (place, answer) in enumerate(placed) if causes else ():
        if any("then" not in box for box in answer.fields.get("boxes", ())):
            cause = causes.get(row) or causes[None]
            placed[row] = place, Answer.failure(f"--then failed on a box: {cause}")
    return placed
