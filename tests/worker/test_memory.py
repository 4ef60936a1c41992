import psutil
import pytest

from tests.file_trees import write_tree
from tunery_common.limits import Limits
from tunery_worker.cgroups import memory_limit
from tunery_worker.memory import memory_cap

LIMIT, NONE_IN_V1 = 2**28, 9223372036854771712
V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


def v1(shown="/", point=V1, controllers="memory"):
    return f"35 26 0:31 {shown} /{point} rw,nosuid shared:14 - cgroup cgroup rw,{controllers}"


def v2(shown="/", point=V2):
    return f"30 24 0:26 {shown} /{point} rw,nosuid - cgroup2 cgroup2 rw,nsdelegate"


def machine(root, groups, mounts, files):
    return write_tree(root, {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts} | files)


LIMITED = {
    "v2 in a namespace": ("0::/", v2(), {f"{V2}/memory.max": LIMIT}),
    "v2 with a parent's limit": (
        "0::/a/b",
        v2(),
        {f"{V2}/a/b/memory.max": "max", f"{V2}/a/memory.max": LIMIT, f"{V2}/c/memory.max": 1},
    ),
    "v2 mounted from outside its namespace": ("0::/", v2("/../.."), {f"{V2}/memory.max": LIMIT}),
    "v1 nested": (
        "5:cpu:/x\n4:memory:/a/b",
        v1(),
        {
            f"{V1}/a/b/memory.limit_in_bytes": 2 * LIMIT,
            f"{V1}/a/memory.limit_in_bytes": LIMIT,
            f"{V1}/memory.limit_in_bytes": NONE_IN_V1,
            f"{V1}/x/memory.limit_in_bytes": 1,
        },
    ),
    "v1 in a container": (
        "4:memory:/docker/1",
        v1("/docker/1"),
        {f"{V1}/memory.limit_in_bytes": LIMIT, f"{V1}/docker/memory.limit_in_bytes": 1},
    ),
    "v1 with a parent out of sight": (
        "4:memory:/",
        v1(),
        {
            f"{V1}/memory.limit_in_bytes": NONE_IN_V1,
            f"{V1}/memory.stat": f"cache 1\nhierarchical_memory_limit {LIMIT}\ntotal_rss 2",
        },
    ),
    "v1 with a parent that does not count its children": (
        "4:memory:/a/b",
        v1(),
        {
            f"{V1}/a/b/memory.limit_in_bytes": LIMIT,
            f"{V1}/a/memory.limit_in_bytes": 1,
            f"{V1}/a/memory.use_hierarchy": 0,
        },
    ),
    "v1 mounted elsewhere with another controller": (
        "4:cpu,memory:/a:b",
        v1(point=r"my\040groups", controllers="cpu,memory"),
        {"my groups/a:b/memory.limit_in_bytes": LIMIT},
    ),
    "hybrid": (
        "4:memory:/a\n0::/a",
        f"{v1()}\n{v2(point=f'{V2}/unified')}",
        {f"{V1}/a/memory.limit_in_bytes": LIMIT, f"{V2}/unified/a/cgroup.procs": 1},
    ),
    "no mounts listed": ("4:memory:/docker/1", "", {f"{V1}/memory.limit_in_bytes": LIMIT}),
    "no groups listed": ("", "", {f"{V2}/memory.max": LIMIT}),
}


@pytest.mark.parametrize("case", LIMITED)
def test_the_compiler_gets_most_of_what_its_group_allows(tmp_path, case):
    assert memory_cap(Limits(), machine(tmp_path, *LIMITED[case])) == int(0.9 * LIMIT)


@pytest.mark.parametrize("text", [NONE_IN_V1, -1, "max", ""])
def test_with_no_limit_it_gets_most_of_the_machine(tmp_path, text):
    files = {f"{V1}/memory.limit_in_bytes": text, f"{V2}/unified/memory.max": "max"}
    root = machine(tmp_path, "4:memory:/\n0::/", f"{v1()}\n{v2(point=f'{V2}/unified')}", files)
    assert memory_limit(root) is None
    assert memory_cap(Limits(), root) == int(0.9 * psutil.virtual_memory().total)
