"""tf.distribute's strategies, each with a custom step, since Keras's `fit` fails under some."""

import json
import os
import socket
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context

from pytest_dlbench import schemes
from pytest_dlbench.adapter import Array
from pytest_dlbench.communication import Batch, RankInfo, ReplicasBuilder
from pytest_dlbench.errors import CannotRun, DlbenchError
from pytest_dlbench.frameworks.tensorflow import tensors, training
from pytest_dlbench.frameworks.tensorflow.modules import SEED_STATE
from pytest_dlbench.optimizers import Recipe

_servers: list[Any] = []


def versions() -> dict[str, str]:
    return {}


def _addresses(site: RankInfo) -> list[str]:
    """A free port for each rank, held until all have one."""
    with socket.create_server((site.address, 0)) as held:
        return site.share(f"{site.address}:{held.getsockname()[1]}", "ports")


def _strategy(scheme: schemes.Scheme, site: RankInfo, device: str) -> Any:
    """None on a rank that only serves another's requests."""
    gpus = tf.config.list_physical_devices("GPU")
    if isinstance(scheme, schemes.Mirrored):
        return _mirrored_strategy(scheme.replicas, site, device, len(gpus))
    if device != "cpu" and scheme.servers:
        raise CannotRun("ParameterServerStrategy runs on CPUs only here")
    own = [] if device == "cpu" else [gpus[int(device.removeprefix("cuda"))]]
    tf.config.set_visible_devices(own, "GPU")
    addresses = _addresses(site)
    if scheme.servers:
        return _parameter_server_strategy(site, addresses)
    task = {"type": "worker", "index": site.rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy()


def _mirrored_strategy(replicas: int, site: RankInfo, device: str, gpus: int) -> Any:
    if site.size > 1:
        raise DlbenchError("Mirrored keeps its replicas in one process. Mark it with ranks=1.")
    if device != "cpu" and gpus < replicas:
        raise CannotRun(f"{replicas} replicas need a GPU each, and there are {gpus}")
    logical = [tf.config.LogicalDeviceConfiguration()] * replicas
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    kind = "CPU" if device == "cpu" else "GPU"
    return tf.distribute.MirroredStrategy([f"/{kind}:{index}" for index in range(replicas)])


def _parameter_server_strategy(site: RankInfo, addresses: list[str]) -> Any:
    """Rank 0 holds the weights and coordinates. The others are workers, and get None."""
    cluster = tf.train.ClusterSpec({"ps": addresses[:1], "worker": addresses[1:]})
    job = ("ps", 0) if site.rank == 0 else ("worker", site.rank - 1)
    _servers.append(tf.distribute.Server(cluster, *job, protocol="grpc"))
    site.share(None, "the servers")
    if site.rank != 0:
        return None
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    return tf.distribute.ParameterServerStrategy(resolver)


def prepare(
    scheme: schemes.Scheme, site: RankInfo, link: None, device: str, threads: int | None
) -> ReplicasBuilder:
    if context.context()._initialized:
        raise CannotRun("a strategy needs a process in which TensorFlow has done nothing else")
    if threads is not None:
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    strategy = _strategy(scheme, site, device)
    coordinator = None
    if scheme.servers and strategy:
        coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)

    def make(
        scheme: schemes.Scheme, build: Callable[[], Any], recipe: Recipe, example: Batch
    ) -> Any:
        if strategy is None:
            return _RemoteWorker()
        with tf.device(None):
            return _StrategyReplicas(strategy, coordinator, site, build, recipe, example)

    return make


class _RemoteWorker:
    """A worker of a parameter server, whose work comes in over gRPC."""

    engine = "grpc"
    numbers: Sequence[int] = ()

    def step(self, batches: Sequence[Batch]) -> None:
        pass

    def run(self, batches: Sequence[Batch], steps: int) -> None:
        pass

    def variables(self) -> list[Any]:
        return []


def _variables_of(model: Any) -> tuple[list[Any], list[Any]]:
    """Its trainable variables and its others, without any random state."""
    variables = [variable for variable in model.variables if variable.name != SEED_STATE]
    trainable = [variable for variable in variables if variable.trainable]
    if any(variable.constraint is not None for variable in trainable):
        raise DlbenchError(
            "The model has weight constraints, and a scheme's check takes each update to "
            "be linear in the gradients. Remove them, or train it in one process."
        )
    others = [variable for variable in variables if not variable.trainable]
    return [variable.value for variable in trainable], [variable.value for variable in others]


class _StrategyReplicas:
    """This process's replicas under a tf.distribute strategy."""

    def __init__(
        self,
        strategy: Any,
        coordinator: Any,
        site: RankInfo,
        build: Callable[[], Any],
        recipe: Recipe,
        example: Batch,
    ) -> None:
        self._strategy = strategy
        self._coordinator = coordinator
        self._recipe = recipe
        self._workers = site.size - 1
        local = 1 if coordinator else len(strategy.extended.worker_devices)
        self.numbers = range(site.rank * local, (site.rank + 1) * local)
        self.engine = self._engine(site)
        with strategy.scope():
            self._model = build()
            if not self._model.built:
                self._model(example[0])
            self._weights, self._state = _variables_of(self._model)
            self._speeds = [tf.Variable(tf.zeros(weight.shape)) for weight in self._weights]
        self._traced = tf.function(self._distributed, autograph=False)
        self._trace([example] * local)

    def _engine(self, site: RankInfo) -> str:
        if site.size == 1:
            return "in-process"
        if not self._coordinator and "GPU" in self._strategy.extended.worker_devices[0]:
            return "nccl"
        return "grpc"

    def _trace(self, batches: Sequence[Batch]) -> None:
        """Make one step, which compiles, and undo it."""
        variables = [*self._weights, *self._state, *self._speeds]
        before = [variable.numpy() for variable in variables]
        self.step(batches)
        for variable, value in zip(variables, before, strict=True):
            variable.assign(value)

    def _on_replica(self, x: Any, labels: Any) -> Any:
        """A step of SGD, written out since Keras's optimizers clip before the all-reduce."""
        sgd = self._recipe.optimizer
        replica = tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            loss = training.loss(self._model(x, training=True), labels)
            loss = training.with_added_loss(loss, [self._model])
        gradients = tape.gradient(loss, self._weights, unconnected_gradients="zero")
        gradients = replica.all_reduce("MEAN", [*map(tf.convert_to_tensor, gradients)])
        if self._recipe.clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self._recipe.clip)
        for weight, speed, gradient in zip(self._weights, self._speeds, gradients, strict=True):
            if sgd.momentum:
                gradient = sgd.momentum * speed + gradient
                speed.assign(gradient)
            weight.assign_sub(sgd.learning_rate * gradient)
        return loss

    def _distributed(self, batches: Sequence[Batch]) -> Any:
        strategy = self._strategy
        given = batches[0]
        if len(batches) > 1:
            spread = strategy.experimental_distribute_values_from_function
            given = spread(lambda where: batches[where.replica_id_in_sync_group])
        losses = strategy.experimental_local_results(strategy.run(self._on_replica, given))
        return tf.add_n(losses) / len(losses)

    def step(self, batches: Sequence[Batch]) -> Any:
        with tf.device(None):
            if self._coordinator:
                return tf.constant(self._coordinator.schedule(self._traced, (batches,)).fetch())
            return self._traced(batches)

    def run(self, batches: Sequence[Batch], steps: int) -> None:
        with tf.device(None):
            if not self._coordinator:
                for _ in range(steps):
                    self._traced(batches)
                return
            for _ in range(steps * self._workers):
                self._coordinator.schedule(self._traced, (batches,))
            self._coordinator.join()

    def variables(self) -> list[tuple[list[Array], list[Array]]]:
        def of(variables: Sequence[Any], index: int) -> list[Array]:
            local = self._strategy.experimental_local_results
            return [tensors.to_numpy(local(variable)[index]) for variable in variables]

        with tf.device(None):
            return [(of(self._weights, at), of(self._state, at)) for at in range(len(self.numbers))]
