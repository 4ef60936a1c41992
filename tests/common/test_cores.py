import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunery.errors import TuneryError
from tunery_common.cores import Cores
from tunery_common.file_locks import lock_within

HOLDER = """
import os, pathlib, sys
from tunery_common.cores import Cores
os.sched_setaffinity(0, {int(sys.argv[2])})
with Cores(pathlib.Path(sys.argv[1])).held():
    print(flush=True)
    sys.stdin.read()
"""
CORES = sorted(os.sched_getaffinity(0))


class Waited(Exception):
    pass


def is_free(folder, cores=CORES):
    def give_up(_):
        raise Waited

    def attempt():
        os.sched_setaffinity(0, cores)  # Of this thread alone.
        with Cores(folder, give_up).held():
            pass

    with ThreadPoolExecutor(1) as pool:
        return not isinstance(pool.submit(attempt).exception(), Waited)


def test_a_process_blocks_only_its_own_cores_and_only_while_it_lives(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path, str(CORES[-1])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert not is_free(tmp_path)
        assert len(CORES) == 1 or is_free(tmp_path, CORES[:-1])
        holder.kill()
    assert is_free(tmp_path)


def test_a_suspended_holder_is_passed_over_by_one_process_at_a_time(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path, str(CORES[-1])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        holder.send_signal(signal.SIGSTOP)
        try:
            with Cores(tmp_path).held():
                holder.kill()
                holder.wait()
                assert not is_free(tmp_path, CORES[-1:])
        finally:
            holder.kill()
    assert is_free(tmp_path)


def test_a_holder_that_hangs_delays_the_others_once(tmp_path):
    news, waits = [], []
    with Cores(tmp_path).held():
        with Cores(tmp_path, on_news=news.append, longest_turn_s=2.5).held():
            assert not is_free(tmp_path)
        with Cores(tmp_path, waits.append, longest_turn_s=2.5).held():
            pass
    assert news == ["waiting", "passed_over", "resumed"] and waits == []


def test_a_holder_that_leaves_no_stamp_delays_each_process_once(tmp_path):
    waits = []
    cores = Cores(tmp_path, waits.append, longest_turn_s=0.2)
    with contextlib.ExitStack() as stack:
        for core in CORES:
            (folder := tmp_path / f"core{core}").mkdir()
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            lock_within(descriptor, 0)
        with cores.held():
            assert sum(waits) > 0.2
        waits.clear()
        with cores.held():
            assert waits == []


def test_a_holder_that_makes_progress_keeps_its_turn(tmp_path):
    holder, waits, news = Cores(tmp_path), [], []

    def work_on(seconds):
        holder.renew()
        waits.append(seconds)
        if sum(waits) > 3:
            raise Waited

    with holder.held(), pytest.raises(Waited), Cores(tmp_path, work_on, news.append, 2).held():
        pass
    assert news == ["waiting"]


def test_a_files_lock_is_not_waited_for_without_end(tmp_path):
    with (tmp_path / "f").open("w") as first, (tmp_path / "f").open("w") as second:
        lock_within(first, 0)
        with pytest.raises(TimeoutError, match="kept it locked"):
            lock_within(second, 0.05)


def test_a_waiter_goes_before_the_holders_next_turn_and_its_clock_stands_still(tmp_path):
    waits, is_waiting, turns = [], threading.Event(), []
    first, second = Cores(tmp_path), Cores(tmp_path, lambda s: (waits.append(s), is_waiting.set()))

    def wait():
        with second.held():
            turns.append("second")

    with ThreadPoolExecutor(1) as pool:
        with first.held():
            pool.submit(wait)
            is_waiting.wait()
        with first.held():
            turns.append("first")

    assert turns == ["second", "first"]
    assert second.clock() + sum(waits) <= time.monotonic()


def test_lent_cores_come_back(tmp_path):
    cores = Cores(tmp_path)
    with cores.held():
        with cores.lent():
            assert is_free(tmp_path)
        assert not is_free(tmp_path)
    with cores.lent():
        pass
    assert is_free(tmp_path)


def test_an_unusable_folder_names_its_setting(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TuneryError, match="TUNERY_LOCK_DIR"), Cores(tmp_path / "file").held():
        pass
