"""Whether what a tool says of its run can be true. Sweeps and `dlbench conform` both ask."""

from pytest_dlbench.legacy.protocol import ResultLine
from pytest_dlbench.legacy.rows import SweepJob

# A training step is many kernels, and launching just one takes microseconds.
_SHORTEST_BATCH = 1e-5
# A tool has a clock of its own, and may average over other batches than it totals.
_CLOCK_SLACK, _AVERAGE_SLACK = 1.01, 1.1


def require(line: ResultLine, job: SweepJob, elapsed: float) -> None:
    """Raises `ValueError` if it cannot. `elapsed` is how long the tool really ran."""
    _require_times(line, job, elapsed)
    _require_epochs(line, job)
    for epoch in line.epochs:
        if epoch.loss is not None and epoch.loss < 0:
            raise ValueError(f"epoch {epoch.epoch} has a negative loss, {epoch.loss:g}")
        # It may be in percent, and a language model gives its perplexity in that place.
        accuracy = epoch.accuracy or 0
        if accuracy < 0 or (accuracy > 100 and job.kind != "rnn"):
            raise ValueError(f"epoch {epoch.epoch} has {accuracy:g}, which is no accuracy")


def _fewest_batches(job: SweepJob) -> int:
    # Language models are given -1 or ignore the size, and unlisted hosts may share an epoch.
    if job.epoch_size < 0 or job.kind == "rnn" or (job.host_file and not job.devices_on_all_hosts):
        return job.epochs
    return max(job.epochs * (job.epoch_size // (job.batch * job.device_count)), 1)


def _require_times(line: ResultLine, job: SweepJob, elapsed: float) -> None:
    total = line.seconds or elapsed
    each = line.seconds_per_batch
    if total > _CLOCK_SLACK * elapsed:
        raise ValueError(f"-t is longer than the tool ran: {total:g} s against {elapsed:.3g} s")
    if each < _SHORTEST_BATCH:
        raise ValueError(f"-a is {each:g} s, and no batch is trained in under 10 µs")
    batches = _fewest_batches(job)
    if each * batches > _AVERAGE_SLACK * total:
        raise ValueError(
            f"-a is not a batch's seconds: {batches} batches of {each:g} s do not fit "
            f"in {total:.3g} s"
        )


def _require_epochs(line: ResultLine, job: SweepJob) -> None:
    """Each exception here is for what one of the older dlbench's tools prints."""
    # TensorFlow's has 0:-:- when it has nothing to list, and may list an epoch more than once.
    listed = [one.epoch for one in line.epochs if (one.accuracy, one.loss) != (None, None)]
    numbers = sorted(set(listed))
    # Caffe's numbers its entries by the batches so far.
    if len(numbers) >= job.epochs and numbers[-1] > max(len(numbers), _fewest_batches(job) / 2):
        return
    if listed != sorted(listed):
        raise ValueError("-I lists its epochs out of order")
    from_zero, from_one = list(range(job.epochs)), list(range(1, job.epochs + 1))
    # TensorFlow's reports at the start of every epoch but the first.
    if numbers in ([], from_zero, from_one, from_zero[1:]):
        return
    raise ValueError(
        f"-I needs one entry for each epoch: {job.epochs} were asked for, and it lists "
        f"{len(numbers)}, from {numbers[0]} to {numbers[-1]}"
    )
