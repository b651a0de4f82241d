"""What GDA, DDA and DiffPure share: running the reverse loop over a batch in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from inspect import signature
from typing import Any, Self

import torch
from torch import Tensor

from gdalab.base import Method, Output, check_settings, serialize_settings, track_progress
from gdalab.data.images import MAX_WORKING_PIXELS
from gdalab.models.classifier import Classifier
from gdalab.models.preprocess import limit_area, resize_image
from gdalab.models.prior_factory import resolve_prior
from gdalab.sampler import Step, concatenate_steps
from gdalab.utils.device import MAX_GRADIENT_BATCH_SIZE
from gdalab.utils.errors import check_integer, check_name

MAX_CHUNK_SIZE = 16  # images, on a CPU
MAX_STAGE_COUNT = 5


class DiffusionMethod(Method):
    """A method that classifies the result of reverse diffusion.

    `steps` names both a setting and a generator, so the settings are a dataclass of their own,
    with at least the fields `prior`, `t0` and `steps`.
    """

    scope = "image"

    def __new__(cls, *args: Any, **settings: Any) -> Self:
        """Refuse an unknown setting with a suggestion, where Python would raise a TypeError."""
        parameters = signature(cls.__init__).parameters
        if all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters.values()):
            for name in settings:
                check_name("setting", name, list(parameters)[1:])
        return super().__new__(cls)

    def __init__(self, classifier: Classifier, settings: Any, seed: int) -> None:
        check_settings(settings)
        self.settings = settings
        super().__init__(classifier, seed=seed)

    def prepare(self) -> None:
        self.prior = resolve_prior(self.settings.prior, self.classifier.runtime)
        check_integer("t0", self.settings.t0, low=0, high=self.prior.max_level)

    def run_sampler(self, x: Tensor, inspect: bool) -> Iterator[Step]:
        """Run the reverse loop on a few images."""
        raise NotImplementedError

    def select_output(self, x: Tensor, first: Tensor, last: Tensor) -> Output:
        """Return the prediction, given the input and the first and last clean estimates."""
        raise NotImplementedError

    def count_views(self) -> int:
        """Return the number of classifier or CLIP views that a step needs for each image."""
        return 1

    def adapt(self, x: Tensor) -> Output:
        stage_names = self._get_stage_names()
        estimates: dict[str, list[Tensor]] = {name: [] for name in stage_names.values()}
        for chunk in self._split_batch(x):
            steps = self.run_sampler(chunk, inspect=False)
            steps_with_progress = track_progress(steps, x, "diffusing", self.settings.steps)
            for index, step in enumerate(steps_with_progress):
                if index in stage_names:
                    estimates[stage_names[index]].append(step.x0)
        stages = {name: torch.cat(chunks) for name, chunks in estimates.items()}
        images = list(stages.values())
        return replace(self._select_at_input_size(x, images[0], images[-1]), stages=stages)

    def steps(self, x: Tensor, inspect: bool = True) -> Iterator[Step]:
        """Run the reverse diffusion one step at a time.

        Args:
            x: Images [B,3,H,W] in [0,1].
            inspect: Report every loss separately, on the last step too. False computes only what
                the result needs.

        Yields:
            A `Step` for each reverse step. The last one's `x0` is the result.

        Example:
            >>> for step in gda.steps(x):
            ...     print(step.t, step.losses["marginal"])
        """
        with self.inference_context():
            chunks = self._split_batch(self.prepare_input(x))
            samplers = [self.run_sampler(chunk, inspect) for chunk in chunks]
        for _ in range(self.settings.steps):
            with self.inference_context():  # exited before the yield, to restore the grad mode
                chunk_steps = [next(sampler) for sampler in samplers]
            yield concatenate_steps(chunk_steps)

    def result(self, x: Tensor, steps: Sequence[Step]) -> Output:
        """Turn recorded steps into a prediction, without diffusing again.

        Args:
            x: The images that `steps` were recorded for.
            steps: All that `steps(x)` yielded.

        Returns:
            The logits and images that calling the method on `x` returns.
        """
        with self.inference_context():
            return self._select_at_input_size(self.prepare_input(x), steps[0].x0, steps[-1].x0)

    def describe(self) -> dict[str, Any]:
        settings = serialize_settings(self.settings) | super().describe()
        return settings | {"prior": self.prior.name, "revision": 3}

    def make_unadapted_output(self, x: Tensor, logits: Tensor) -> Output:
        """Return the output without any diffusion: every stage is a copy of the input."""
        reduced = limit_area(x, MAX_WORKING_PIXELS)
        stages = {name: reduced.clone() for name in self._get_stage_names().values()}
        return Output(logits, x.clone(), stages)

    def _split_batch(self, x: Tensor) -> Sequence[Tensor]:
        """Reduce large images, and split the batch into chunks that fit in memory."""
        x = limit_area(x, MAX_WORKING_PIXELS)
        runtime = self.classifier.runtime
        cost_per_image = max(self.count_views(), self.prior.memory_cost(x))
        chunk_size = runtime.get_chunk_size(MAX_GRADIENT_BATCH_SIZE) // cost_per_image
        chunk_size = min(chunk_size, runtime.get_chunk_size(MAX_CHUNK_SIZE))
        return x.split(max(1, chunk_size))

    def _get_stage_names(self) -> dict[int, str]:
        """Name evenly spaced steps, the first and the last among them, by their index."""
        last_index, intervals = self.settings.steps - 1, MAX_STAGE_COUNT - 1
        indices = [stage * last_index // intervals for stage in range(MAX_STAGE_COUNT)]
        return {index: f"step {index + 1}" for index in indices}

    def _select_at_input_size(self, x: Tensor, first: Tensor, last: Tensor) -> Output:
        """Enlarge only `last`, since `first` is never returned."""
        return self.select_output(x, first, resize_image(last, *x.shape[2:]))
