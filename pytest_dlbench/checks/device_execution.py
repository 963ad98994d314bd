"""Runs an implementation and leaves what it computes on the device."""

from collections.abc import Callable, Mapping
from typing import Any

from pytest_dlbench.adapter import SupportsLargeTensors, Tensor, TensorInfo, require
from pytest_dlbench.checks.device_measures import DeviceMeasures
from pytest_dlbench.checks.execution import Execution
from pytest_dlbench.checks.implementation import Implementation, StagedTensors
from pytest_dlbench.checks.outputs import as_array
from pytest_dlbench.checks.request import Outcome, Request
from pytest_dlbench.checks.tensor_names import UPSTREAM, written_path

# Makes an output's upstream gradient, given its name.
UpstreamMaker = Callable[[str, TensorInfo], Tensor]


class DeviceExecution(Execution):
    """An execution whose `Outcome` has tensors in place of arrays.

    `staged.values` holds the variables alone. An upstream gradient that is staged already is used
    again, and any other comes from `make_upstream`, or is drawn. A checksum shows whether the
    kernel overwrote a tensor. It reads the part that `watched` gives, by default all of it.
    """

    def __init__(
        self,
        implementation: Implementation,
        staged: StagedTensors,
        request: Request,
        make_upstream: UpstreamMaker | None = None,
        watched: Callable[[str, Tensor], Tensor] = lambda _, tensor: tensor,
    ) -> None:
        super().__init__(implementation, staged, request)
        self._watched = watched
        self._large = require(implementation.adapter, SupportsLargeTensors)
        self._measures = DeviceMeasures(self._large, implementation.device)
        self._make_upstream = make_upstream
        self._declared = implementation.arguments.inplace
        self._checksums: dict[str, str] = {}

    def run(self) -> Outcome:
        for name, tensor in self._staged.tensors.items():
            if name not in self._declared:  # The call gets a copy of those.
                self._watch(name, tensor)
        outcome = super().run()
        outcome.changed = {
            path: tensor
            for path, tensor in outcome.changed.items()
            if path not in self._declared or self._differs_from_input(path, tensor)
        }
        return outcome

    def _read(self, value: Any) -> Any:
        return self._large.detached(value) if self._large.is_tensor(value) else as_array(value)

    def _zero_gradient(self, name: str) -> Any:
        tensors = dict(self._implementation.with_variables(self._staged.tensors))
        return self._large.arrays.zeros_like(self._large.detached(tensors[name]))

    def _upstream(self, name: str, info: TensorInfo) -> Tensor:
        if self._make_upstream and name not in self._staged.upstream:
            self._staged.upstream[name] = self._make_upstream(name, info)
        if name not in self._staged.upstream:
            self._implementation.upstream(self._staged, self._request, name, info)
        tensor = self._staged.upstream[name]
        if UPSTREAM in self._declared:
            return self._large.copy(tensor)
        self._watch(name, tensor)
        return tensor

    def _note_overwritten_upstream(self, upstream: Mapping[str, Tensor]) -> None:
        for name, tensor in upstream.items():
            if self._has_changed(name, tensor):
                self._outcome.changed[UPSTREAM] = tensor

    def _note_overwritten(self) -> None:
        for name, tensor in self._staged.tensors.items():
            if self._has_changed(name, tensor):
                self._outcome.changed.setdefault(name, tensor)
        if self._implementation.under_test:
            super()._note_overwritten()

    def _watch(self, name: str, tensor: Tensor) -> None:
        """Only the kernel is held to what it declares. An immutable tensor is its own copy."""
        if self._implementation.under_test and self._large.has_mutable_tensors:
            self._checksums[name] = self._checksum(name, tensor)

    def _has_changed(self, name: str, tensor: Tensor) -> bool:
        return name in self._checksums and self._checksums[name] != self._checksum(name, tensor)

    def _checksum(self, name: str, tensor: Tensor) -> str:
        return self._measures.checksum(self._watched(name, self._large.detached(tensor)))

    def _differs_from_input(self, path: str, tensor: Tensor) -> bool:
        given = self._staged.tensors.get(written_path(path))
        if given is None or tuple(given.shape) != tuple(tensor.shape):
            return True
        return self._measures.count_different(self._large.detached(given), tensor) > 0
