"""The ways to run a module's sublayers: as one stored program, or as a series of calls."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from kernelserve import _arrays
from kernelserve._client import Client
from kernelserve._program import Program
from kernelserve._steps import Input, Step
from kernelserve.models import bulk, pairformer
from kernelserve.models.pairformer import ROLES, Sublayer
from kernelserve.torch import library, operands
from kernelserve.torch.libraries import Rows

Tracks = dict[str, Tensor]


@dataclass
class Job:
    """The arguments of `pairformer.build`, for one call of a module."""

    inputs: Mapping[str, Tensor]
    precisions: Mapping[str, str]
    attrs: Mapping[str, object]
    masks_transitions: bool = True

    def key(self) -> Hashable:
        """Equal for jobs with the same fused steps."""
        return (*self.inputs, *self.precisions.items(), self.masks_transitions, *self.attrs.items())

    def fused_steps(self, sublayers: Sequence[Sublayer]) -> tuple[list[Step], dict[str, Step]]:
        """For inference. They have an `Input` in the place of each of the job's tensors."""
        return self.steps(sublayers, {name: Input(name) for name in self.inputs}, fuses=True)

    def steps(
        self, sublayers: Sequence[Sublayer], inputs: Mapping[str, object], fuses: bool = False
    ) -> tuple[list[Step], dict[str, Step]]:
        if not self.masks_transitions:
            sublayers = [
                replace(s, is_masked=False) if ROLES[s.role].op == "transition" else s
                for s in sublayers
            ]
        if fuses:
            sublayers = pairformer.fuse(sublayers, self.precisions)
        return pairformer.build(sublayers, inputs, self.precisions, **self.attrs)


class Stored:
    """A module's weights on a server, and a program for each way in which it has been called."""

    def __init__(
        self,
        client: Client,
        sublayers: Sequence[Sublayer],
        is_current: Callable[[], bool],
        progress: bool,
    ) -> None:
        self.client, self.is_current = client, is_current
        arrays = [
            _arrays.to_numpy(rows.tensor(), name)
            for sublayer in sublayers
            for name, rows in sublayer.weights.items()
        ]
        tensors = iter(bulk.put_all(client, arrays, progress))
        self._sublayers = [
            replace(s, weights={n: next(tensors) for n in s.weights}) for s in sublayers
        ]
        self._programs: dict[Hashable, Program] = {}

    def run(self, job: Job) -> Tracks:
        if (key := job.key()) not in self._programs:
            steps, outputs = job.fused_steps(self._sublayers)
            self._programs[key] = self.client.program(steps, outputs=outputs)
        tracks = {track: job.inputs[track] for track in job.precisions}
        out = {track: operands.new_output(x, x.shape, x.dtype) for track, x in tracks.items()}
        self._programs[key](job.inputs, out=out)
        return out


class InProcess:
    """Inference on a local client, which reads the parameters as they are at each call."""

    def __init__(self, sublayers: Sequence[Sublayer]) -> None:
        self._sublayers = sublayers
        self._steps: dict[Hashable, tuple[list[Step], dict[str, Step]]] = {}

    def run(self, client: Client, job: Job) -> Tracks:
        if (key := job.key()) not in self._steps:
            self._steps[key] = job.fused_steps(self._sublayers)
        steps, last = self._steps[key]
        results: dict[Step, Mapping[str, Tensor]] = {}  # Of each track's latest step only.

        def tensor_of(source: Any) -> Tensor:
            if isinstance(source, Rows):
                return source.tensor()
            if isinstance(source, Input):
                return job.inputs[source.name]
            if isinstance(source, Step):
                return results[source]["out"]
            return results[source.step][source.name]

        for step in steps:
            inputs = {name: tensor_of(source) for name, source in step.inputs.items()}
            outputs = ["out", "bias"] if "pair_bias.proj.weight" in inputs else None
            results[step] = client.run(
                step.op, inputs, outputs=outputs, label=step.label, attrs=step.attrs
            )
            if isinstance(earlier := step.inputs["x"], Step):
                del results[earlier]
        return {track: results[step]["out"] for track, step in last.items()}


def run_each(
    client: Client | None,
    sublayers: Sequence[Sublayer],
    dropout: Callable[[str, Tensor], Tensor | None] | None,
    job: Job,
) -> Tracks:
    """On the parameters as they are now. Autograd keeps only each sublayer's input."""
    tracks = {track: job.inputs[track] for track in job.precisions}
    for sublayer, step in zip(sublayers, job.steps(sublayers, job.inputs)[0], strict=True):
        track = ROLES[sublayer.role].track
        inputs: dict[str, Any] = {n: rows.tensor() for n, rows in sublayer.weights.items()}
        inputs["x"] = x = tracks[track]
        if "z" in step.inputs:
            inputs["z"] = tracks["z"]
        if "mask" in step.inputs:
            inputs["mask"] = step.inputs["mask"]
        factor = dropout(sublayer.role, x) if dropout else None
        attrs = step.attrs | {"label": step.label}
        if factor is None:
            tracks[track] = library.call(step.op, client, inputs, **attrs)
        else:
            tracks[track] = library.add_dropped(step.op, client, inputs, factor, attrs)
    return tracks
