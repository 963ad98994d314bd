import os
import sys
import threading

import pytest

from pytest_dlbench.timing import move_to_core


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says where threads may run")
def test_other_threads_are_moved_off_the_core_and_all_keep_their_own_cores(monkeypatch):
    allowed, moves, own = {}, [], threading.get_native_id()

    def set_cores(thread, chosen):
        allowed[thread] = chosen
        moves.append((thread, chosen))

    monkeypatch.setattr(os, "listdir", lambda _: ["1", "2", str(own)])
    monkeypatch.setattr(os, "sched_getaffinity", lambda thread: allowed[thread])
    monkeypatch.setattr(os, "sched_setaffinity", set_cores)
    before = {0: {0, 1, 2}, own: {0, 1, 2}, 1: {0, 1, 2}, 2: {1, 2}}
    allowed |= before
    move_to_core(1)
    assert moves[::2] == [(1, {0, 2}), (2, {2}), (own, {1})]
    assert allowed == before
