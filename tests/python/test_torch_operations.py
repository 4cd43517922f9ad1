"""Each call of torch.distributed, against values worked out locally."""

import functools
import itertools
import math

import pytest
import torch
import torch.distributed as dist
from ranks import on_torch
from torch.distributed import ReduceOp
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

# Gloo stands in for NCCL as the other half, because it can be made without a GPU.
BACKENDS = ["tutti", "cpu:tutti,cuda:gloo"] if torch.__version__ >= (2, 16) else ["tutti"]
GUARD = 99


@pytest.fixture(params=BACKENDS)
def run(request):
    return functools.partial(on_torch, backend=request.param)


def values(seed, rows=4, dtype=torch.float32):
    return torch.randint(1, 5, (rows, 3), generator=torch.Generator().manual_seed(seed)).to(dtype)


class Views:
    """Makes tensors with odd strides in larger storage, and checks that the rest is untouched."""

    LAYOUTS = {
        "plain": lambda store, rows: store[: rows * 3].view(rows, 3),
        "offset": lambda store, rows: store[5 : 5 + rows * 3].view(rows, 3),
        "transposed": lambda store, rows: store[1 : 1 + rows * 3].view(3, rows).T,
        "sliced": lambda store, rows: store[: rows * 7].view(rows, 7)[:, 1::2],
    }

    def __init__(self, layout):
        self.layout = self.LAYOUTS[layout]
        self.made = []

    def __call__(self, content):
        store = torch.full((len(content) * 7 + 9,), GUARD, dtype=content.dtype)
        self.made.append((store, len(content)))
        return self.layout(store, len(content)).copy_(content)

    def blank(self, rows=4):
        return self(torch.zeros(rows, 3))

    def check(self):
        for store, rows in self.made:
            self.layout(store, rows).fill_(GUARD)
            assert (store == GUARD).all()


def every_collective(rank, size, view, call):
    """Yields (actual, expected). `call` makes one call, and returns once it has ended."""
    inputs = [values(other) for other in range(size)]
    mine, total, root = inputs[rank], sum(inputs), size - 1
    # table[a][b] goes from rank a to rank b.
    table = [[values(10 * a + b, (a + 2 * b) % 4) for b in range(size)] for a in range(size)]
    column = [line[rank] for line in table]
    uneven = [values(other, other) for other in range(size)]

    call(dist.all_reduce, x := view(mine))
    yield x, total
    call(dist.all_reduce_coalesced, xs := [view(mine), view(mine[:1] * 2), view(mine[:0])])
    yield xs, [total, total[:1] * 2, total[:0]]
    call(dist.reduce, x := view(mine), root)
    yield x, total if rank == root else mine
    call(dist.broadcast, x := view(mine), root)
    yield x, inputs[root]

    call(dist.all_gather, xs := [view.blank(len(part)) for part in uneven], view(uneven[rank]))
    yield xs, uneven
    call(dist.all_gather_into_tensor, x := view.blank(4 * size), view(mine))
    yield x, torch.cat(inputs)
    lists = [[view.blank(), view.blank(1)] for _ in inputs]
    call(dist.all_gather_coalesced, lists, [view(mine), view(mine[:1])])
    yield lists, [[part, part[:1]] for part in inputs]

    xs = [view.blank() for _ in inputs] if rank == root else None
    call(dist.gather, view(mine), xs, root)
    yield xs, inputs if rank == root else None
    if hasattr(dist, "gather_single"):
        call(
            dist.gather_single,
            view(mine),
            x := view.blank(4 * size) if rank == root else None,
            root,
        )
        yield x, torch.cat(inputs) if rank == root else None
    call(dist.scatter, x := view.blank(), [*map(view, inputs)] if rank == root else None, root)
    yield x, mine

    call(dist.reduce_scatter, x := view.blank(rank), [view(part + rank) for part in uneven])
    yield x, uneven[rank] * size + sum(range(size))
    call(dist.reduce_scatter_tensor, x := view.blank(), y := view(torch.cat(inputs) + rank))
    yield (x, y), (mine * size + sum(range(size)), torch.cat(inputs) + rank)

    call(
        dist.all_to_all, xs := [view.blank(len(part)) for part in column], [*map(view, table[rank])]
    )
    yield xs, column
    x, y = view.blank(sum(map(len, column))), view(torch.cat(table[rank]))
    call(dist.all_to_all_single, x, y, [*map(len, column)], [*map(len, table[rank])])
    yield x, torch.cat(column)
    call(dist.all_to_all_single, x := view.blank(4 * size), view(torch.cat(inputs) + rank))
    yield x, torch.cat([mine + other for other in range(size)])
    call(dist.barrier)


def every_message(rank, size, view):
    right, left = (rank + 1) % size, (rank - 1) % size
    sends = [dist.isend(view(values(rank + tag)), right, tag=tag) for tag in (1, 2, 3)]
    assert dist.recv(x := view.blank(), left, tag=3) == left
    yield x, values(left + 3)
    dist.irecv(x := view.blank(), left, tag=2).wait()
    yield x, values(left + 2)
    assert dist.recv(x := view.blank(), tag=1) == left
    yield x, values(left + 1)
    x, y = view.blank(), view(values(rank))
    batch = dist.batch_isend_irecv(
        [dist.P2POp(dist.irecv, x, left), dist.P2POp(dist.isend, y, right)]
    )
    assert all(work.wait() for work in sends + batch)
    yield x, values(left)
    if rank == 0:
        dist.send(view(values(7)), 1)
    elif rank == 1:
        dist.recv(x := view.blank(), 0)
        yield x, values(7)


def blocking(function, *arguments):
    function(*arguments)


def waiting(function, *arguments):
    function(*arguments, async_op=True).wait()


def by_future(function, *arguments):
    work = function(*arguments, async_op=True)
    (work.get_future() if isinstance(work, dist.Work) else work).wait()


def by_barrier(function, *arguments):
    function(*arguments, async_op=True)
    dist.barrier()


@pytest.mark.parametrize("size", [1, 2, 3])
def test_every_call_in_every_layout(run, size):
    def rank(rank, size):
        for layout in Views.LAYOUTS:
            view = Views(layout)
            for call in (blocking, waiting, by_future, by_barrier):
                for actual, expected in every_collective(rank, size, view, call):
                    assert_close(actual, expected, rtol=0, atol=0)
            for actual, expected in every_message(rank, size, view) if size > 1 else []:
                assert_close(actual, expected, rtol=0, atol=0)
            view.check()

    run(size, rank)


def test_a_receive_is_filled_without_a_wait(run):
    def rank(rank, size):
        dist.irecv(x := torch.zeros(3, 4).T, 1 - rank)
        dist.isend(values(rank), 1 - rank)
        dist.destroy_process_group()
        assert_close(x, values(1 - rank))

    run(2, rank)


LARGE = 8, 16, 64, 32  # so many elements that the ranks exchange layouts
ORDERS = {
    "plain": torch.clone,
    "channels last": lambda x: x.to(memory_format=torch.channels_last),
    "reversed": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "sliced": lambda x: torch.stack([x, x], -1)[..., 0],
    "flat": lambda x: x.flatten().clone(),
}


def test_large_tensors_whose_layouts_differ(run):
    def rank(rank, size):
        numbers = torch.arange(math.prod(LARGE), dtype=torch.int32).view(LARGE)
        for number, names in enumerate(itertools.product(ORDERS, repeat=2)):
            make = ORDERS[names[rank]]
            for call in (blocking, (waiting, by_barrier)[number % 2]):
                call(dist.all_reduce, x := make(numbers * (rank + 1)))
                call(dist.broadcast, y := make(numbers * rank), 1)
                assert torch.equal(x.reshape(LARGE), numbers * 3), names
                assert torch.equal(y.reshape(LARGE), numbers), names
        if rank == 0:
            with pytest.raises(RuntimeError, match="root"):
                dist.group.WORLD.broadcast(numbers, 2)
        dist.all_reduce(x, async_op=True)
        dist.all_reduce(x)
        assert torch.equal(x.reshape(LARGE), numbers * 12)

    run(2, rank)


def test_permuted_tensors_are_not_copied(run):
    def resident_peak():
        (line,) = (line for line in open("/proc/self/status") if line.startswith("VmHWM"))
        return int(line.split()[1]) << 10

    def rank(rank, size):
        x = torch.empty(16, 64, 128, 128, memory_format=torch.channels_last).fill_(1)
        before = resident_peak()
        for call in (blocking, by_barrier):
            call(dist.all_reduce, x)
            call(dist.broadcast, x, 1)
        assert resident_peak() - before < x.nbytes / 2
        assert x.min() == x.max() == 4

    run(2, rank)


def test_every_operator_and_type(run):
    def rank(rank, size):
        references = {
            ReduceOp.SUM: sum,
            ReduceOp.PRODUCT: math.prod,
            ReduceOp.MIN: lambda xs: functools.reduce(torch.minimum, xs),
            ReduceOp.MAX: lambda xs: functools.reduce(torch.maximum, xs),
        }
        bitwise = {
            ReduceOp.BAND: lambda xs: xs[0] & xs[1] & xs[2],
            ReduceOp.BOR: lambda xs: xs[0] | xs[1] | xs[2],
            ReduceOp.BXOR: lambda xs: xs[0] ^ xs[1] ^ xs[2],
        }
        scaled = {
            ReduceOp.AVG: lambda xs: sum(xs) / 3,
            dist._make_nccl_premul_sum(0.5): lambda xs: sum(xs) / 2,
        }
        floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
        for dtype in [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *floats]:
            inputs = [values(other, 6, dtype) for other in range(size)]
            for op, reference in (references | (scaled if dtype in floats else bitwise)).items():
                dist.all_reduce(x := inputs[rank].clone(), op)
                assert_close(x, reference(inputs))
                dist.reduce_scatter_tensor(x := torch.empty(2, 3, dtype=dtype), inputs[rank], op)
                assert_close(x, reference(inputs)[2 * rank :][:2])
                dist.reduce(x := inputs[rank].clone(), 1, op)
                assert_close(x, reference(inputs) if rank == 1 else inputs[rank])

        dist.all_reduce(x := torch.ones(2), dist._make_nccl_premul_sum(torch.tensor(float(rank))))
        assert x.tolist() == [3, 3]
        dist.all_reduce(x := torch.tensor([rank == 0, False]))
        assert x.tolist() == [True, False]
        dist.all_reduce(x := torch.tensor([1 + 2j]))
        assert x.tolist() == [3 + 6j]
        # A type that tutti lacks can be moved, though not reduced.
        odd = torch.tensor([rank], dtype=torch.uint8).view(torch.float8_e4m3fnuz)
        dist.all_gather_into_tensor(x := odd.new_empty(size), odd)
        assert x.view(torch.uint8).tolist() == [0, 1, 2]
        with pytest.raises(RuntimeError, match="no type torch.float8_e4m3fnuz"):
            dist.all_reduce(odd)

    run(3, rank)


def test_sparse_sums(run):
    def rank(rank, size):
        dense = [values(other) * (values(9 + other) > other + 1) for other in range(size)]
        dist.all_reduce(x := dense[rank].to_sparse())
        assert_close(x.to_dense(), sum(dense))

    run(3, rank)


def test_inputs_that_overlap_outputs(run):
    def rank(rank, size):
        outputs = [torch.full((2,), float(rank)) for _ in range(size)]
        dist.all_gather(outputs, outputs[0])
        assert [x.tolist() for x in outputs] == [[0, 0], [1, 1]]
        x = torch.arange(4.0)
        dist.reduce_scatter_tensor(x[:2], x)
        assert x.tolist() == [4 * rank, 4 * rank + 2, 2, 3]
        dist.all_to_all_single(x := torch.arange(2) + 10 * rank, x)
        assert x.tolist() == [rank, 10 + rank]

    run(2, rank)


def test_tensors_of_autograd_and_of_inference_mode(run):
    def rank(rank, size):
        weight = torch.nn.Parameter(torch.full((2, 3), float(rank)).T)
        loss = (weight * weight).sum()
        dist.broadcast(weight, 1)
        loss.backward()
        assert (weight == 1).all()
        with torch.inference_mode():
            x = torch.ones(2, 3).T
            dist.all_reduce(x, async_op=True).get_future().wait()
        assert (x == 2).all()

    run(2, rank)


def test_coalescing(run):
    def rank(rank, size):
        for async_ops in (False, True):
            xs = [torch.ones(2), torch.ones(3, 2, dtype=torch.int64).T]
            gathered = [x.new_empty(size, *x.shape) for x in xs]
            for step in (
                lambda x, y: dist.all_reduce(x),
                lambda x, y: dist.all_gather_into_tensor(y, x),
                lambda x, y: dist.reduce_scatter_tensor(x, y),
            ):
                with dist._coalescing_manager(async_ops=async_ops) as manager:
                    for x, y in zip(xs, gathered, strict=True):
                        step(x, y)
                manager.wait()
            assert all((x == 4).all() for x in xs) and all((y == 2).all() for y in gathered)

        with dist._coalescing_manager(device=torch.device("cpu"), async_ops=True) as manager:
            dist.irecv(x := torch.zeros(2, 2).T, 1 - rank)
            dist.isend(torch.full((2, 2), 1.0 + rank), 1 - rank)
        manager.works[0].get_future().wait()
        manager.wait()
        assert (x == 2 - rank).all()

    run(2, rank)


def test_objects(run):
    def rank(rank, size):
        mine, everyones = {"rank": "x" * rank}, [{"rank": "x" * other} for other in range(size)]
        dist.all_gather_object(found := [None] * size, mine)
        assert found == everyones
        dist.gather_object(mine, found := [None] * size if rank == 1 else None, 1)
        assert found == (everyones if rank == 1 else None)
        dist.broadcast_object_list(found := [mine, rank], 2)
        assert found == [everyones[2], 2]
        dist.scatter_object_list(found := [None], everyones if rank == 0 else None, 0)
        assert found == [mine]
        if rank == 2:
            dist.send_object_list(everyones, 0)
        elif rank == 0:
            assert dist.recv_object_list(found := [None] * size, 2) == 2
            assert found == everyones

    run(3, rank)


def test_receives_from_any_rank(run):
    def rank(rank, size):
        if rank > 0:
            for step in range(5):
                dist.send(torch.tensor([rank, step]), 0, tag=4)
            return
        tensors = [torch.zeros(2, dtype=torch.int64) for _ in range(10)]
        works = [dist.irecv(tensor, tag=4) for tensor in tensors]
        works[-1].get_future().wait()
        for work, tensor in zip(works, tensors, strict=True):
            assert work.wait() and work._source_rank() == tensor[0]
        for source in (1, 2):
            assert [step for sender, step in tensors if sender == source] == [0, 1, 2, 3, 4]

    run(3, rank)


def test_a_receive_from_one_rank_does_not_overtake_one_from_any(run):
    def rank(rank, size):
        tensors = [torch.tensor([rank * step]) for step in range(4)]
        if rank == 0:
            works = [dist.irecv(x, src) for x, src in zip(tensors, [None, 1, 1, None], strict=True)]
        dist.barrier()
        if rank == 1:
            works = [dist.isend(x, 0) for x in tensors]
        assert all(work.wait() for work in works)
        assert torch.cat(tensors).tolist() == [0, 1, 2, 3]

    run(2, rank)


def test_sub_groups(run):
    def rank(rank, size):
        pair, rest = dist.new_group([0, 2]), dist.new_group([1, 2])
        for group, ranks in [(pair, [0, 2]), (rest, [1, 2])]:
            if rank in ranks:
                dist.all_reduce(x := torch.tensor(rank + 1), group=group)
                dist.broadcast(y := torch.tensor(rank), 2, group=group)
                assert (x, y) == (sum(ranks) + 2, 2)
                dist.destroy_process_group(group)
        if torch.__version__ >= (2, 16):  # before that, PyTorch splits only groups bound to a GPU
            part = dist.split_group(split_ranks=[[2, 0]])
            if rank != 1:
                dist.all_gather_object(found := [None, None], rank, group=part)
                assert found == [2, 0]
        dist.barrier()

    run(3, rank)


def test_the_methods_of_a_process_group(run):
    def rank(rank, size):
        group = dist.group.WORLD
        x = torch.tensor([rank + 1.0])
        assert group.allreduce([x]).get_future().wait()[0] == 3
        group.allreduce(x).wait()
        group.allreduce([x], ReduceOp.PRODUCT).wait()
        group.broadcast(x, 1).wait()
        group.allgather(found := [torch.zeros(1), torch.zeros(1)], x).wait()
        group.barrier().wait()
        assert torch.cat(found).tolist() == [36, 36]
        assert (group.group_name, group.group_desc) == ("0", "default_pg")
        assert group._get_backend(torch.device("cpu")).name() == "tutti"

    run(2, rank)


def test_bad_arguments_leave_the_group_usable(run):
    def rank(rank, size):
        x = torch.ones(3)
        for call, text in [
            (lambda: dist.all_gather_into_tensor(torch.ones(5), x), "5 elements, but needs 6"),
            (lambda: dist.all_gather_into_tensor(torch.ones(6).int(), x), "differ in type"),
            (lambda: dist.all_gather([x.clone()], x), "1 entries, but the group has 2"),
            (lambda: dist.reduce_scatter_tensor(torch.ones(1), x), "do not divide"),
            (lambda: dist.all_to_all_single(x.clone(), x), "do not divide"),
            (lambda: dist.all_to_all_single(x.clone(), x, [1, 1], [1, 2]), "adds up to 2"),
            (lambda: dist.all_reduce(x, ReduceOp.BOR), "bor"),
            (lambda: dist.broadcast(x, 2), "root"),
        ]:
            with pytest.raises(RuntimeError, match=text):
                call()
        dist.all_reduce(x)
        assert x.tolist() == [2, 2, 2]

    run(2, rank)


@pytest.mark.parametrize("count", [4, 300_000])
def test_outputs_that_overlap_each_other(run, count):
    def rank(rank, size):
        for call in (blocking, waiting):
            x, other = torch.ones(count), torch.ones(count)
            call(dist.all_reduce_coalesced, [x, other, x[1:], x])
            assert (x == 2).all() and (other == 2).all()
            for y in (x, x[::2]):
                call(dist.all_gather, [y, y], torch.full_like(y, 5 + rank))
                assert (y == 6).all()

    run(2, rank)


def test_tensors_that_are_odd_but_harmless(run):
    def rank(rank, size):
        dist.broadcast(x := torch.ones(1).expand(4) if rank == 0 else torch.zeros(4), 0)
        assert x.tolist() == [1] * 4
        dist.all_reduce(torch._neg_view(torch.empty(0).as_strided((2, 0), (0, 1))))
        halves = torch.view_as_complex(torch.ones(2, 2, dtype=torch.float16))
        dist.reduce_scatter_tensor(x := halves.new_empty(1), halves)
        assert torch.view_as_real(x).tolist() == [[2, 2]]
        dist.gather(x := torch.ones(2, device="meta"), [x, x] if rank == 0 else None)

    run(2, rank)
