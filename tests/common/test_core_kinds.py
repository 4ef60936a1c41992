import os

import pytest

from tests.file_trees import write_tree
from tunery_common.core_kinds import chosen_kind, on_timing_cores
from tunery_common.hardware import detect_hardware
from tunery_common.host_cpu import allowed_cores

CPUS = "sys/devices/system/cpu"
INTEL = "processor: 0\ncpu family: 6\nmodel: 151\nmodel name: Core i7"
A55, A76, X1 = "0xd05", "0xd0b", "0xd44"


def each_core(name, values):
    return {f"{CPUS}/cpu{core}/{name}": value for core, value in enumerate(values)}


def intel(root, performance="0-3", efficiency="4-5,6,7", online="0-7"):
    files = {"proc/cpuinfo": INTEL, f"{CPUS}/online": online}
    files |= {"sys/devices/cpu_core/cpus": performance, "sys/devices/cpu_atom/cpus": efficiency}
    return write_tree(root, files | each_core("cache/index2/size", ["1280K"] * 4 + ["2048K"] * 4))


def arm(root, parts, capacities=(), files=()):
    blocks = (f"processor: {n}\nCPU implementer: 0x41\nCPU part: {p}" for n, p in enumerate(parts))
    listed = {"proc/cpuinfo": "\n\n".join(blocks), f"{CPUS}/online": f"0-{len(parts) - 1}"}
    return write_tree(root, listed | each_core("cpu_capacity", capacities) | dict(files))


def test_workers_on_two_kinds_of_core_share_no_records_and_no_queue(tmp_path):
    fast, slow = (detect_hardware(intel(tmp_path), cores) for cores in ([0, 1], [6, 7]))
    assert (fast.cpu, fast.l2_bytes) == ("Core i7 (6/151), performance cores", 1280 * 1024)
    assert (slow.cpu, slow.l2_bytes) == ("Core i7 (6/151), efficiency cores", 2048 * 1024)
    assert fast.identity(1) != slow.identity(1) and fast.name != slow.name


def test_a_worker_that_may_use_both_kinds_is_one_on_the_faster(tmp_path):
    assert detect_hardware(intel(tmp_path), [3, 4, 5]) == detect_hardware(tmp_path, [3])


@pytest.mark.parametrize("capacities", [(), (400, 400, 1024, 1024)])
def test_a_big_core_is_described_by_its_own_part(tmp_path, capacities):
    root = arm(tmp_path, [A55, A55, A76, A76], capacities)
    assert detect_hardware(root, range(4)).cpu == "Arm (0x41/0xd0b), performance cores"
    assert detect_hardware(root, [0, 1]).cpu == "Arm (0x41/0xd05), efficiency cores"


def test_kinds_are_told_by_register_or_by_capacity_alone(tmp_path):
    registers = each_core("regs/identification/midr_el1", ["0x412fd050", "0x00000000414fd0b0"])
    kind = chosen_kind(arm(tmp_path / "a", [A55, A55], files=registers), [0, 1])
    assert (kind.numbers, kind.design) == ((1,), "0x41/0xd0b")
    clustered = arm(tmp_path / "b", [A55] * 3, [600, 1024, 1000])
    assert chosen_kind(clustered, range(3)).numbers == (1, 2)


def test_three_kinds_have_three_names(tmp_path):
    root = arm(tmp_path, [A55, A76, X1], [300, 900, 1024])
    assert [chosen_kind(root, [core]).rank for core in range(3)] == [2, 1, 0]
    assert len({chosen_kind(root, [core]).name for core in range(3)}) == 3


def test_a_machine_with_one_kind_keeps_its_name(tmp_path):
    binned = detect_hardware(arm(tmp_path / "a", [A76] * 3, [1024, 980, 1001]), [1])
    assert (binned.cpu, binned.cores) == ("Arm (0x41/0xd0b)", allowed_cores())
    plain = detect_hardware(intel(tmp_path / "b", "0-7", ""), [7])
    assert (plain.cpu, plain.l2_bytes) == ("Core i7 (6/151)", 1280 * 1024)


def test_timing_keeps_to_one_kind_and_then_gives_the_others_back(tmp_path):
    *slow, fast = everything = sorted(os.sched_getaffinity(0))
    root = intel(tmp_path, fast, ",".join(map(str, slow)), ",".join(map(str, everything)))
    with on_timing_cores(root):
        assert os.sched_getaffinity(0) == {fast}
    assert sorted(os.sched_getaffinity(0)) == everything
