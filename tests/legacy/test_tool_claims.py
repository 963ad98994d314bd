"""What an external tool may say of a run of 3 epochs, each of 100 batches, that took a minute."""

from dataclasses import replace

import pytest

from pytest_dlbench.legacy import plausibility, protocol
from pytest_dlbench.legacy.rows import SweepJob

JOB = SweepJob("cnn", "alexnet", (0, 1), 0, 50, 3, 10_000, 0.01)
EPOCHS = "-I 0:0.4:1.9,1:0.5:1.5,2:0.6:1.2"


def judge(text, job=JOB):
    plausibility.require(protocol.find([text]), job, elapsed=60.0)


@pytest.mark.parametrize(
    "text",
    [
        f"-t 59.9 -a 0.19 {EPOCHS}",
        f"-t - -a 0.19 {EPOCHS}",
        f"-t 59 -a 0.001 {EPOCHS}",  # Starting took nearly all of the time.
        "-t 50 -a 0.1 -I 1:41.5:1.9,2:52.0:1.5,3:60.1:1.2",
        '-t 50 -a 0.1 -I "1:0.4:1.9,2:0.5:1.5"',
        '-t 50 -a 0.1 -I "100:0.4:1.9,200:0.5:1.5,300:0.6:1.2"',
        "-t 50 -a 0.1 -I 0:-:2.0,0:-:1.9,1:-:1.5,2:-:1.2",
        '-t 50 -a 0.1 -I "0:-:-"',
        "-t 50 -a 0.1",
    ],
)
def test_what_can_be_true(text):
    judge(text)


def test_a_language_model_gives_perplexities():
    job = replace(JOB, kind="rnn", epoch_size=-1)
    judge("-t 50 -a 0.3 -I 0:420:610,1:300:350,2:250:260", job)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"-t 65 -a 0.1 {EPOCHS}", "-t is longer than the tool ran"),
        (f"-t 50 -a 16 {EPOCHS}", "300 batches of 16 s do not fit"),
        (f"-t - -a 0.3 {EPOCHS}", "300 batches of 0.3 s do not fit"),
        (f"-t 50 -a 0.000001 {EPOCHS}", "under 10 µs"),
        ("-t 50 -a 0.1 -I 0:0.4:1.9,1:0.5:1.5", "3 were asked for, and it lists 2"),
        ("-t 50 -a 0.1 -I 0:-:2,1:-:2,2:-:2,3:-:2", "it lists 4"),
        ("-t 50 -a 0.1 -I 0:-:2,0:-:2,0:-:2", "it lists 1"),
        ("-t 50 -a 0.1 -I 0:-:2,1:-:2,7:-:2", "from 0 to 7"),
        ("-t 50 -a 0.1 -I 2:-:2,1:-:2,0:-:2", "out of order"),
        ("-t 50 -a 0.1 -I 0:-:2,1:-:-2,2:-:2", "negative loss"),
        ("-t 50 -a 0.1 -I 0:-:2,1:101:2,2:-:2", "no accuracy"),
    ],
)
def test_what_cannot(text, cause):
    with pytest.raises(ValueError, match=cause):
        judge(text)
