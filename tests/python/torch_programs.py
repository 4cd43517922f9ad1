"""Seeded programs of torch.distributed calls: a number of ranks, some groups, and many steps."""

import inspect
import random
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch_calls  # noqa: F401
import torch_methods  # noqa: F401
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch_steps import KINDS, SEQUENCES, TIMEOUT


@dataclass(frozen=True)
class Program:
    seed: int
    size: int
    kinds: tuple[str, ...]
    compiler: str | None = None


def eager_program(seed):
    kinds = [name for name, (_, traits) in KINDS.items() if "compiled only" not in traits] * 3
    if torch.__version__ < (2, 16):  # PyTorch may refuse it for any backend but Gloo.
        kinds = [name for name in kinds if name != "monitored_barrier"]
    random.Random(seed).shuffle(kinds)
    return Program(seed, [3, 2, 4, 1, 2, 3, 2][seed % 7], tuple(kinds))


def compiled_program(seed):
    kinds = [name for name, (_, traits) in KINDS.items() if "compiles" in traits]
    random.Random(seed).shuffle(kinds)
    return Program(seed, 2, (*kinds, "chain", "chain", "chain"), "aot_eager")


def make_groups(seed, size):
    """Pairs of a description and a group, or the error with which the group was refused."""
    rng, rank = random.Random(f"groups {seed}"), dist.get_rank()
    order = rng.sample(range(size), size)
    cut = rng.randint(min(2, size), max(size - 1, min(2, size)))
    some, parts = order[:cut], [part for part in (order[:cut], order[cut:]) if part]
    form = rng.choice(["list", "tuple", "numpy ints", "array", "range"])
    given, columns = SEQUENCES[form](some), 2 - size % 2
    mine = SEQUENCES[form](some if rank in some else parts[-1])
    # PyTorch names these by how many groups a rank has made, which must be the same on all ranks.
    hashed = {
        "local new_group": lambda: dist.new_group(mine, TIMEOUT, use_local_synchronization=True),
        "split_group": lambda: dist.split_group(split_ranks=parts, timeout=TIMEOUT),
        "partial split_group": lambda: dist.split_group(split_ranks=[some], timeout=TIMEOUT),
    }
    counted = {
        "new_group": lambda: dist.new_group(given, TIMEOUT, group_desc="some"),
        "unsorted new_group": lambda: dist.new_group(order, TIMEOUT, sort_ranks=False),
        "new_subgroups": lambda: dist.new_subgroups(columns, timeout=TIMEOUT)[0],
        "enumeration": lambda: dist.new_subgroups_by_enumeration(parts, TIMEOUT)[0],
        "mesh": lambda: init_device_mesh("cpu", (size // columns, columns)).get_group(0),
        "shuffled mesh": lambda: DeviceMesh("cpu", [order]).get_group(1),
    }
    if torch.__version__ < (2, 15):  # Only a group with a GPU can be split.
        del hashed["split_group"], hashed["partial split_group"]
    if "sort_ranks" not in inspect.signature(dist.new_group).parameters:
        del counted["unsorted new_group"]
    makers = [_nth(hashed, seed), _nth(counted, 2 * seed), _nth(counted, 2 * seed + 1)]
    groups = [("None", None), ("WORLD", dist.group.WORLD)]
    for name, make in makers:
        try:
            group = make()
        except Exception as error:
            group = error
        groups.append((f"{name} ({parts}, {form})", group))
    return groups


def _nth(choices, index):
    return list(choices.items())[index % len(choices)]
