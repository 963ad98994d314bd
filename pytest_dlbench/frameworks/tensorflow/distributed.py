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
from pytest_dlbench.optimizers import Recipe

_servers: list[Any] = []


def versions() -> dict[str, str]:
    return {}


def _addresses(site: RankInfo) -> list[str]:
    """A free port for each rank, held until all have one."""
    with socket.create_server((site.address, 0)) as held:
        return site.share(f"{site.address}:{held.getsockname()[1]}", "ports")


def _strategy(scheme: schemes.Scheme, site: RankInfo, device: str) -> Any:
    gpus = tf.config.list_physical_devices("GPU")
    if isinstance(scheme, schemes.Mirrored):
        if site.size > 1:
            raise DlbenchError("Mirrored keeps its replicas in one process. Mark it with ranks=1.")
        if device != "cpu" and len(gpus) < scheme.replicas:
            raise CannotRun(
                f"{scheme.replicas} replicas need a GPU each, and there are {len(gpus)}"
            )
        logical = [tf.config.LogicalDeviceConfiguration()] * scheme.replicas
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], logical
        )
        kind = "CPU" if device == "cpu" else "GPU"
        return tf.distribute.MirroredStrategy([f"/{kind}:{n}" for n in range(scheme.replicas)])
    if device != "cpu" and scheme.servers:
        raise CannotRun("ParameterServerStrategy runs on CPUs only here")
    own = [] if device == "cpu" else [gpus[int(device.removeprefix("cuda"))]]
    tf.config.set_visible_devices(own, "GPU")
    addresses = _addresses(site)
    if not scheme.servers:
        task = {"type": "worker", "index": site.rank}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
        return tf.distribute.MultiWorkerMirroredStrategy()
    cluster = tf.train.ClusterSpec({"ps": addresses[:1], "worker": addresses[1:]})
    job = ("worker", site.rank - 1) if site.rank else ("ps", 0)
    _servers.append(tf.distribute.Server(cluster, *job, protocol="grpc"))
    site.share(None, "the servers")
    if site.rank:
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
            return _Serving()
        with tf.device(None):
            return _Replicas(strategy, coordinator, site, build, recipe, example)

    return make


class _Serving:
    """A worker of a parameter server, whose work comes in over gRPC."""

    engine, numbers = "grpc", list[int]()

    def step(self, batches: Sequence[Batch]) -> None:
        pass

    def run(self, batches: Sequence[Batch], steps: int) -> None:
        pass

    def variables(self) -> list[Any]:
        return []


class _Replicas:
    def __init__(
        self,
        strategy: Any,
        coordinator: Any,
        site: RankInfo,
        build: Callable[[], Any],
        recipe: Recipe,
        example: Batch,
    ) -> None:
        self._strategy, self._coordinator, self._recipe = strategy, coordinator, recipe
        self._workers = site.size - 1
        local = 1 if coordinator else len(strategy.extended.worker_devices)
        self.numbers = range(site.rank * local, (site.rank + 1) * local)
        on_gpus = "GPU" in strategy.extended.worker_devices[0] if not coordinator else False
        self.engine = "in-process" if site.size == 1 else "nccl" if on_gpus else "grpc"
        with strategy.scope():
            self._model = build()
            if not self._model.built:
                self._model(example[0])
            kept = [v for v in self._model.variables if v.name != "seed_generator_state"]
            self._weights = [v.value for v in kept if v.trainable]
            if any(v.constraint is not None for v in kept if v.trainable):
                raise DlbenchError(
                    "The model has weight constraints, and a scheme's check takes each update to "
                    "be linear in the gradients. Remove them, or train it in one process."
                )
            self._state = [v.value for v in kept if not v.trainable]
            self._speeds = [tf.Variable(tf.zeros(w.shape)) for w in self._weights]
        self._traced = tf.function(self._distributed, autograph=False)
        every = [*self._weights, *self._state, *self._speeds]
        first = [variable.numpy() for variable in every]
        self.step([example] * local)
        for variable, value in zip(every, first, strict=True):
            variable.assign(value)

    def _on_replica(self, x: Any, labels: Any) -> Any:
        """Keras's optimizers would clip before the all-reduce, and not after it."""
        sgd, replica = self._recipe.optimizer, tf.distribute.get_replica_context()
        with tf.GradientTape() as tape:
            loss = training.loss(self._model(x, training=True), labels)
            loss = training.with_added_loss(loss, [self._model])
        gradients = tape.gradient(loss, self._weights, unconnected_gradients="zero")
        gradients = replica.all_reduce("MEAN", [*map(tf.convert_to_tensor, gradients)])
        if self._recipe.clip:
            gradients, _ = tf.clip_by_global_norm(gradients, self._recipe.clip)
        for weight, speed, gradient in zip(self._weights, self._speeds, gradients, strict=True):
            if sgd.momentum:
                speed.assign(gradient := sgd.momentum * speed + gradient)
            weight.assign_sub(sgd.learning_rate * gradient)
        return loss

    def _distributed(self, batches: Sequence[Batch]) -> Any:
        strategy, given = self._strategy, batches[0]
        if batches[1:]:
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
