"""Run one process's share of a call's tasks, and resume online methods from their saved state."""

import functools
import sys
import time
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import NamedTuple

from torch import Tensor
from tqdm.auto import tqdm

from gdalab.data.images import MAX_WORKING_PIXELS
from gdalab.evaluation.examples import ExampleCollector
from gdalab.evaluation.plan import ImageReader, Plan, Task, run_task
from gdalab.evaluation.record import is_rank_running, read_record
from gdalab.evaluation.store import State, Store

POLL_INTERVAL = 1.0  # seconds between checks of the other processes


class Job(NamedTuple):
    """A pending task, and how to initialize its method."""

    task: Task
    reset: bool  # whether to reset the method first
    state: State | None = None  # what to load after the reset


@dataclass
class Worker:
    """Runs the tasks of one rank. Processes communicate only through the run directory."""

    plan: Plan
    store: Store
    collector: ExampleCollector | None
    resumable: bool
    rank: int
    world_size: int
    progress: bool

    def run_until_complete(self) -> None:
        """Return when every part is saved. Take over the tasks of ranks that aren't running."""
        self._run_jobs(self._list_pending_jobs({self.rank}))
        logged_ranks: set[int] = set()
        while pending_ranks := self._find_pending_ranks():
            other_ranks = pending_ranks - {self.rank} if self._can_share_parts() else set()
            running_ranks = {
                rank for rank in other_ranks if is_rank_running(self.store.directory, rank)
            }
            if pending_ranks - running_ranks:
                self._run_jobs(self._list_pending_jobs(pending_ranks - running_ranks))
                continue
            self._log_waiting(running_ranks - logged_ranks)
            logged_ranks |= running_ranks
            time.sleep(POLL_INTERVAL)

    def _can_share_parts(self) -> bool:
        """Processes with different fingerprints reject each other's parts, so only one waits."""
        fingerprints = read_record(self.store.directory)["fingerprints"]
        return fingerprints == self.store.record["fingerprints"]

    def _log_waiting(self, ranks: set[int]) -> None:
        """To avoid duplicate messages, the other ranks log only a wait for rank 0."""
        for rank in sorted(ranks if self.rank == 0 else ranks & {0}):
            print(f"gdalab: process {self.rank} is waiting for process {rank}.", file=sys.stderr)

    def _assign_shards(self) -> Iterator[tuple[int, list[Task]]]:
        """Yield (rank, tasks) round-robin. A shard is an online method's episode, or one task."""
        plan = self.plan
        for method_index, name in enumerate(plan.method_specs):
            if plan.is_online(name):
                shards = plan.list_episodes(name, plan.streams)
            else:
                shards = [[task] for task in plan.list_tasks(name, plan.streams)]
            for index, tasks in enumerate(shards, start=method_index):
                yield index % self.world_size, tasks

    def _find_pending_ranks(self) -> set[int]:
        ranks = set()
        for rank, tasks in self._assign_shards():
            if len(self.store.load_parts(tasks)) < len(tasks):
                ranks.add(rank)
        return ranks

    def _list_pending_jobs(self, ranks: Collection[int]) -> list[Job]:
        jobs = []
        for rank, tasks in self._assign_shards():
            if rank not in ranks:
                continue
            if self.plan.is_online(tasks[0].method_name):
                jobs += self._resume_episode(tasks)
            elif not self.store.load_part(tasks[0]):
                jobs.append(Job(tasks[0], reset=tasks[0].positions.start == 0))
        return jobs

    def _resume_episode(self, episode: list[Task]) -> list[Job]:
        """Delete the episode's invalid results, and list its jobs from the last valid state on."""
        completed = list(takewhile(self.store.load_part, episode))
        if len(completed) == len(episode):
            return []
        start, state = self._find_checkpoint(completed)
        # Everything after the first missing part depends on that part, so it is invalid too.
        for task in episode[len(completed) :]:
            self.store.delete_part(task)
            if start == 0 or task.stream is not episode[start - 1].stream:
                self.store.save_state(task, None)
        first_job = Job(episode[start], reset=True, state=state)
        return [first_job] + [Job(task, reset=False) for task in episode[start + 1 :]]

    def _find_checkpoint(self, completed: list[Task]) -> tuple[int, State | None]:
        """Return the last state saved after a task of `completed`, and the next task's index."""
        device = self.plan.classifier.runtime.device
        task_ends = [(task.stream, task.positions.stop) for task in completed]
        task_by_stream = {task.stream: task for task in reversed(completed)}
        for stream, task in task_by_stream.items():
            position, state = self.store.load_state(task, device)
            if (stream, position) in task_ends:
                return task_ends.index((stream, position)) + 1, state
        return 0, None

    def _run_jobs(self, jobs: list[Job]) -> None:
        # Sort by stream and batch, so that each image is read and corrupted once for all methods.
        stream_index = {stream: index for index, stream in enumerate(self.plan.streams)}
        batch_size = self.plan.batch_size
        jobs.sort(
            key=lambda job: (stream_index[job.task.stream], job.task.positions.start // batch_size)
        )
        image_count = sum(len(job.task.positions) for job in jobs)
        show_progress = self.progress and image_count > 0 and self.rank == 0
        with tqdm(total=image_count, unit="image", smoothing=0, disable=not show_progress) as bar:
            for stream, stream_jobs in groupby(jobs, key=lambda job: job.task.stream):
                bar.set_description(str(stream.key))
                read_image = _cache_reader(stream.read_image, batch_size)
                for job in stream_jobs:
                    self._run_job(job, read_image)
                    bar.update(len(job.task.positions))

    def _run_job(self, job: Job, read_image: ImageReader) -> None:
        task = job.task
        method = self.plan.get_task_method(task)
        if job.reset:
            method.reset()
        if job.state is not None:
            method.load_state(job.state)
        on_batch = functools.partial(self.collector.collect_batch, task) if self.collector else None
        part = run_task(task, method, read_image, on_batch)
        self.store.save_part(task, self.store.stamp_part(task, part) if self.resumable else part)
        # Save the state after the part, so that an interruption between them repeats one batch.
        if self.resumable and method.get_scope() == "stream":
            needs_state = self.plan.continual or task.positions.stop < len(task.stream)
            self.store.save_state(task, method.state() if needs_state else None)


def _cache_reader(read_image: ImageReader, max_count: int) -> ImageReader:
    """Cache the last `max_count` images, except those over MAX_WORKING_PIXELS."""
    cache: dict[int, Tensor] = {}

    def read_cached_image(position: int) -> Tensor:
        image = cache[position] if position in cache else read_image(position)
        if image.shape[2:].numel() <= MAX_WORKING_PIXELS:
            cache[position] = image
        if len(cache) > max_count:
            del cache[next(iter(cache))]
        return image

    return read_cached_image
