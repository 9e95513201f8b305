import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from crm_spark.learning.hardware import own_core

pytestmark = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs Linux cores")


def scheduling():
    return os.sched_getaffinity(0), os.sched_getscheduler(0)


def test_ranks_that_fill_the_machine_take_a_core_each_and_give_it_back():
    before = cores, _ = scheduling()
    with pytest.raises(KeyError), own_core(len(cores) - 1, len(cores)), ThreadPoolExecutor(1) as thread:
        assert scheduling() == thread.submit(scheduling).result() == ({max(cores)}, os.SCHED_BATCH)
        raise KeyError
    assert scheduling() == before


def test_other_ranks_are_left_to_the_scheduler():
    before = cores, _ = scheduling()
    for workers in (1, len(cores) + 1):
        with own_core(0, workers):
            assert scheduling() == before
