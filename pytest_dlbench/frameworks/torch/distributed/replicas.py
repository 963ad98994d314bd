"""A rank's replica under each of torch's training schemes."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pytest_dlbench import schemes
from pytest_dlbench.adapter import Array
from pytest_dlbench.communication import (
    Batch,
    Communicator,
    ExchangeReading,
    RankInfo,
    ReplicasBuilder,
)
from pytest_dlbench.compressors import Compressor
from pytest_dlbench.errors import CannotRun
from pytest_dlbench.frameworks.torch import optimizers, tensors, training
from pytest_dlbench.frameworks.torch.distributed import hooks
from pytest_dlbench.frameworks.torch.distributed.meter import HookMeter
from pytest_dlbench.optimizers import Recipe


def _scatter(flat: Tensor, targets: Iterable[Tensor]) -> None:
    """Copy consecutive pieces of `flat` into the targets."""
    targets = list(targets)
    with torch.no_grad():
        for target, piece in zip(
            targets, torch.split(flat, [t.numel() for t in targets]), strict=True
        ):
            target.copy_(piece.view(target.shape))


class IndependentReplicas:
    """A replica that trains alone, from the same first weights as the others.

    The other schemes override `_wrap`, `_exchange` or `_update`.
    """

    def __init__(self, scheme: Any, link: Communicator, model: nn.Module, recipe: Recipe) -> None:
        self.numbers: Sequence[int] = [link.rank]
        self.engine = link.name
        self._scheme = scheme
        self._link = link
        self._clip = recipe.clip
        self._model = model.train()
        self._steps = 0
        self._share_first_weights(model)
        self._forward = self._wrap(model)
        self._weights = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = optimizers.make(recipe.optimizer, self._weights)

    def _share_first_weights(self, model: nn.Module) -> None:
        """Each rank has drawn weights of its own, unless the test has seeded them."""
        for weight in model.parameters():
            flat = weight.detach().flatten()
            self._link.broadcast(flat, 0)
            _scatter(flat, [weight])

    def _wrap(self, model: nn.Module) -> nn.Module:
        return model

    def _exchange(self) -> None:
        """Between the backward pass and the update."""

    def _update(self) -> None:
        self._clip_gradients()
        self._optimizer.step()

    def _clip_gradients(self) -> None:
        if self._clip:
            torch.nn.utils.clip_grad_norm_(self._weights, self._clip)

    def _gradients(self) -> list[Tensor]:
        """A weight that the backward pass did not reach is first given zeros."""
        for weight in self._weights:
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self._weights if weight.grad is not None]

    def _flat_weights(self) -> Tensor:
        return torch.cat([weight.detach().flatten() for weight in self._weights])

    def _flat_gradients(self) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in self._gradients()])

    def _backward(self, batch: Batch) -> Tensor:
        self._optimizer.zero_grad()
        with torch.enable_grad():
            loss = training.loss(self._forward(batch[0]), batch[1])
        loss.backward()  # type: ignore[no-untyped-call]
        return loss.detach()

    def step(self, batches: Sequence[Batch]) -> Tensor | None:
        self._steps += 1
        loss = self._backward(batches[0])
        self._exchange()
        self._update()
        return loss

    def run(self, batches: Sequence[Batch], steps: int) -> None:
        for _ in range(steps):
            self.step(batches)

    def variables(self) -> list[tuple[list[Array], list[Array]]]:
        def whole(tensor: Any) -> Array:
            return tensors.to_numpy(
                tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
            )

        held = (t for m in self._model.modules() for t in (*m.parameters(False), *m.buffers(False)))
        fixed = {id(tensor): tensor for tensor in held if not tensor.requires_grad}
        return [(list(map(whole, self._weights)), list(map(whole, fixed.values())))]


class DdpReplicas(IndependentReplicas):
    """A replica under DistributedDataParallel, with the user's hook if there is one."""

    def _wrap(self, model: nn.Module) -> nn.Module:
        wrapped = DistributedDataParallel(model)
        if self._scheme.hook:
            wrapped.register_comm_hook(hooks.copy_of_state(self._scheme.state), self._scheme.hook)
        return wrapped


class CompressedDdpReplicas(IndependentReplicas):
    """A replica under DistributedDataParallel, with a compressor as its metered hook."""

    def _wrap(self, model: nn.Module) -> nn.Module:
        wrapped = DistributedDataParallel(model)
        self._meter = HookMeter(self._link)
        wrapped.register_comm_hook(
            None, self._meter.around(hooks.hook_for(self._scheme, self._link))
        )
        return wrapped

    def step(self, batches: Sequence[Batch]) -> Tensor | None:
        self._meter.next_step()
        return super().step(batches)

    def exchanged(self, gradients: Sequence[Array], batch: Batch) -> list[Array]:
        with ExitStack() as stack:
            for weight, array in zip(self._weights, gradients, strict=True):
                given = torch.tensor(array).to(weight)
                stack.enter_context(weight.register_hook(lambda _, given=given: given))  # type: ignore[no-untyped-call]
            self._backward(batch)
        return list(map(tensors.to_numpy, self._gradients()))

    @contextmanager
    def metered(self, timed: bool) -> Iterator[list[ExchangeReading]]:
        self._meter.readings, self._meter.timed = [], timed
        try:
            yield self._meter.readings
        finally:
            self._meter.readings = None


class FsdpReplicas(IndependentReplicas):
    """A replica whose weights FSDP shards over the ranks."""

    def _wrap(self, model: nn.Module) -> nn.Module:
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import fully_shard

        mesh = DeviceMesh.from_group(self._link.native, next(model.parameters()).device.type)
        tied = len([*model.named_parameters(remove_duplicate=False)]) > len([*model.parameters()])
        # Only a chain is sure to use each child's weights inside that child's own call.
        if isinstance(model, nn.Sequential) and not tied:
            for child in model.children():
                if list(child.parameters()):
                    fully_shard(child, mesh=mesh)
        # A unit's output must not be overwritten, or the hook that gathers its weights is lost.
        for module in model.modules():
            if isinstance(module, nn.ReLU):
                module.inplace = False
        fully_shard(model, mesh=mesh)
        return model


class OwnExchangeReplicas(IndependentReplicas):
    """A replica whose gradients the user's own function exchanges."""

    def _share_first_weights(self, model: nn.Module) -> None:
        """That is part of the user's scheme, and is checked."""

    def _exchange(self) -> None:
        self._gradients()
        self._scheme.exchange(list(self._weights))


class ParameterServerReplicas(IndependentReplicas):
    """A replica whose gradients rank 0 averages, to send back the updated weights."""

    def _update(self) -> None:
        link = self._link
        flat = self._flat_gradients()
        if link.rank != 0:
            link.send(flat, 0)
        else:
            spare = torch.empty_like(flat)
            for other in range(1, link.size):
                link.receive(spare, other)
                flat += spare
            _scatter(flat / link.size, self._gradients())
            super()._update()
            flat = self._flat_weights()
        link.broadcast(flat, 0)
        if link.rank != 0:
            _scatter(flat, self._weights)


class AsyncParameterServerReplicas(IndependentReplicas):
    """A worker that waits for no other, or on rank 0 the server that they all update."""

    def step(self, batches: Sequence[Batch]) -> Tensor | None:
        """The server takes as many gradients as there are workers, from whichever are ready."""
        link = self._link
        if link.rank != 0:
            loss = self._backward(batches[0])
            self._clip_gradients()
            flat = self._flat_gradients()
            link.send(flat, 0)
            link.receive(flat, 0)
            _scatter(flat, self._weights)
            return loss
        flat = self._flat_weights()
        for _ in range(link.size - 1):
            sender = dist.recv(flat)
            _scatter(flat, self._gradients())
            self._optimizer.step()
            link.send(self._flat_weights(), sender)
        return None


class LocalStepsReplicas(IndependentReplicas):
    """A replica that trains alone, and averages its weights with the others' now and then."""

    def _update(self) -> None:
        super()._update()
        if self._steps % self._scheme.period == 0:
            flat = self._flat_weights()
            self._link.allreduce(flat)
            _scatter(flat / self._link.size, self._weights)


class RingNeighboursReplicas(IndependentReplicas):
    """A replica that averages its weights with its neighbours' before each update."""

    def _exchange(self) -> None:
        link = self._link
        own = self._flat_weights()
        total = own.clone()
        spare = torch.empty_like(own)
        # Of two ranks each has one neighbour, and a rank alone has none.
        offsets = (1, -1)[: link.size - 1]
        for offset in offsets:
            link.exchange(
                own, (link.rank + offset) % link.size, spare, (link.rank - offset) % link.size
            )
            total += spare
        _scatter(total / (1 + len(offsets)), self._weights)


_KINDS: dict[type, type[IndependentReplicas]] = {
    schemes.Ddp: DdpReplicas,
    schemes.Fsdp: FsdpReplicas,
    schemes.Own: OwnExchangeReplicas,
    schemes.ParameterServer: ParameterServerReplicas,
    schemes.AsyncParameterServer: AsyncParameterServerReplicas,
    schemes.LocalSteps: LocalStepsReplicas,
    schemes.RingNeighbours: RingNeighboursReplicas,
    schemes.Independent: IndependentReplicas,
}


def prepare(
    scheme: schemes.Scheme, site: RankInfo, link: Communicator, device: str, threads: int | None
) -> ReplicasBuilder:
    if isinstance(scheme, schemes.AsyncParameterServer) and device != "cpu":
        raise CannotRun("NCCL cannot receive from whichever rank is ready")
    on_cpus = isinstance(scheme, schemes.Fsdp) and device == "cpu"
    if on_cpus and not hasattr(torch.cpu.Stream, "record_event"):
        raise CannotRun(f"FSDP2 in torch {torch.__version__} needs a GPU")

    def make(
        scheme: schemes.Scheme, build: Callable[[], Any], recipe: Recipe, example: Batch
    ) -> Any:
        # A copy, since the model may be the user's own, and a scheme takes its parameters over.
        model = copy.deepcopy(build()).to(tensors.native_device(device))
        kind = CompressedDdpReplicas if isinstance(scheme, Compressor) else _KINDS[type(scheme)]
        return kind(scheme, link, model, recipe)

    return make
