"""Kinds of step that call the functions of torch.distributed."""

import torch
import torch.distributed as dist
from torch_steps import TIMEOUT, digest, kind

# Collectives


@kind("reduces", "compiles")
def all_reduce(s):
    s.collective(dist.all_reduce, tensor=s.tensor(), op=s.op)


@kind("reduces")
def all_reduce_coalesced(s):
    tensors = [s.tensor(), s.tensor(s.rows(3)), s.tensor(())][: s.pick("count", [1, 2, 3])]
    s.collective(dist.all_reduce_coalesced, tensors=tensors, op=s.op)


@kind("reduces")
def sparse_all_reduce(s):
    dense_shape = s.pick("dense axes", [(), (), (2,), (2, 3), (0,)])
    sparse_shape = s.pick("sparse axes", [(5,), (3, 4), (1000,), ()])
    tensors = []
    for _ in range(s.rarely("count", 1, [2], 0.15)):
        count = s.own.choice([0, 1, 4, 9])
        indices = [[s.own.randrange(length) for _ in range(count)] for length in sparse_shape]
        indices = torch.tensor(indices, dtype=torch.int64).view(len(sparse_shape), count)
        values = s.values((count, *dense_shape))
        tensor = torch.sparse_coo_tensor(indices, values, sparse_shape + dense_shape)
        tensor = tensor.coalesce() if s.own.random() < 0.5 else tensor
        is_flavoured = s.flavour in ("parameter", "leaf", "computed", "subclass")
        tensors.append(s.watch(s.flavoured(tensor) if is_flavoured else tensor))
    if len(tensors) == 1:
        s.collective(dist.all_reduce, tensor=tensors[0])
    elif s.is_member:
        s.finish(s.call(s.process_group.allreduce, tensors))


@kind("reduces", "compiles")
def reduce(s):
    s.holds_garbage = s.rank != s.root  # Gloo leaves partial sums on the other ranks.
    s.collective(dist.reduce, tensor=s.tensor(), **s.peer("dst", s.root), op=s.op)


@kind("compiles")
def broadcast(s):
    tensor = s.tensor(is_written=s.rank != s.root)
    s.collective(dist.broadcast, tensor=tensor, **s.peer("src", s.root))


@kind("compiles")
def all_gather(s):
    outputs = s.tensors()
    alias = s.rarely("input", None, {"own output": s.rank, "first output": 0}, 0.2)
    tensor = s.input() if alias is None else outputs[alias]
    s.collective(dist.all_gather, tensor_list=outputs, tensor=tensor)


@kind("rows", "compiles")
def all_gather_into_tensor(s):
    output, input = s.tensor(s.joined()), s.input()
    if s.rarely("input", "", ["own part"], 0.2) and output.numel():
        input = output.detach().chunk(s.size)[s.rank]
    s.collective(dist.all_gather_into_tensor, output_tensor=output, input_tensor=input)


@kind()
def all_gather_coalesced(s):
    shapes = [s.shape, s.rows(2)]
    outputs = [[s.tensor(shape) for shape in shapes] for _ in range(s.size)]
    inputs = [s.input(shape) for shape in shapes]
    s.collective(dist.all_gather_coalesced, output_tensor_lists=outputs, input_tensor_list=inputs)


@kind("compiles")
def gather(s):
    outputs = s.tensors() if s.rank == s.root else None
    s.collective(dist.gather, tensor=s.input(), gather_list=outputs, **s.peer("dst", s.root))


@kind()
def scatter(s):
    inputs = s.tensors(is_written=False) if s.rank == s.root else None
    s.collective(dist.scatter, tensor=s.tensor(), scatter_list=inputs, **s.peer("src", s.root))


@kind("reduces", "compiles")
def reduce_scatter(s):
    counts, is_uneven = s.counts()[0], s.rarely("sizes", "", ["uneven"], 0.3)
    shapes = [s.rows(count) if is_uneven else s.shape for count in counts]
    output, inputs = s.tensor(shapes[s.rank]), [s.input(shape) for shape in shapes]
    s.collective(dist.reduce_scatter, output=output, input_list=inputs, op=s.op, lazy=True)


@kind("reduces", "rows", "compiles")
def reduce_scatter_tensor(s):
    output, input = s.tensor(), s.input(s.joined())
    if (
        s.rarely("output", "", ["own part"], 0.2)
        and input.numel()
        and s.layout in ("plain", "offset")
    ):
        output = input.detach().chunk(s.size)[s.rank]
    s.collective(dist.reduce_scatter_tensor, output=output, input=input, op=s.op, lazy=True)


@kind()
def all_to_all(s):
    outputs, inputs = s.tensors(), s.tensors(is_written=False)
    s.collective(dist.all_to_all, output_tensor_list=outputs, input_tensor_list=inputs)


def splits(s):
    """The rows that this rank receives from each rank, and those that it sends."""
    counts = s.counts()
    return [row[s.rank] for row in counts], counts[s.rank]


@kind("dense", "rows", "compiles")
def all_to_all_single(s):
    shape = s.joined()
    s.collective(dist.all_to_all_single, output=s.tensor(shape), input=s.input(shape))


@kind("dense", "compiles")
def uneven_all_to_all_single(s):
    received, sent = splits(s)
    s.collective(
        dist.all_to_all_single,
        output=s.tensor(s.rows(sum(received))),
        input=s.input(s.rows(sum(sent))),
        output_split_sizes=s.sequence(received),
        input_split_sizes=s.sequence(sent),
    )


@kind("compiles")
def barrier(s):
    s.collective(dist.barrier)


@kind("reduces", "members")
def barrier_in_place_of_wait(s):
    """A barrier on Gloo ends after all earlier collectives."""
    tensors, keywords = s.tensors(2), dict(group=s.group, async_op=True)
    s.finish(s.call(dist.all_reduce, tensors[0], s.op, **keywords))
    s.finish(s.call(dist.broadcast, tensors[1], group_src=s.root, **keywords))
    s.call(dist.barrier, s.group)
    s.note("before any wait", digest(tensors))


@kind()
def monitored_barrier(s):
    timeout, for_all = s.pick("timeout", [None, TIMEOUT, 20.0]), s.pick("all", [False, True])
    s.note("result", s.call(dist.monitored_barrier, s.group, timeout, for_all))


@kind("reduces", "rows", "members")
def coalescing_manager(s):
    name = s.pick("call", ["all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"])
    calls = []
    for shape in s.shape, s.rows(2):
        whole, part = s.tensor(s.joined(shape)), s.tensor(shape)
        forms = {"all_reduce": (part, s.op), "all_gather_into_tensor": (whole, part)}
        calls.append(forms.get(name, (part, whole, s.op)))
    try:
        with s.modes(), dist._coalescing_manager(s.group, async_ops=s.is_async) as manager:
            for arguments in calls:
                getattr(dist, name)(*arguments, group=s.group)
    finally:  # After an error, PyTorch would go on collecting the group's calls.
        dist.distributed_c10d._world.pg_coalesce_state.clear()
    for work in manager.works:
        s.finish(work, lazy=name == "reduce_scatter_tensor")


@kind("reduces", "dense")
def several_in_flight(s):
    s.is_async = True
    calls = [all_reduce, broadcast, all_gather, gather, scatter, uneven_all_to_all_single, barrier]
    for index in range(4):
        s.pick(f"call {index}", {call.__name__: call for call in calls})(s)


@kind("reduces", "world")
def two_groups_in_any_order(s):
    other = dist.new_group(timeout=TIMEOUT)
    calls = [(s.tensor(), group) for group in (dist.group.WORLD, other)]
    for tensor, group in s.own.sample(calls, 2):
        s.finish(s.call(dist.all_reduce, tensor, s.op, group, async_op=True))
    s.wait_for_all()
    dist.barrier()  # On Gloo, a rank that closes a group may fail the others' last call.
    dist.destroy_process_group(other)


@kind("reduces", "dense", "members")
def tensors_that_differ(s):
    """Only shapes differ here: ranks whose types differ get an error on tutti, by design."""
    s.dtype, s.operator, shape = torch.float32, "SUM", s.own.choice([(12,), (3, 4), (2, 1, 6)])
    call = s.pick("call", ["all_reduce", "broadcast", "all_gather", "all_to_all_single"])
    if call == "all_reduce":
        s.collective(dist.all_reduce, tensor=s.tensor(shape))
    elif call == "broadcast":
        s.collective(dist.broadcast, tensor=s.tensor(shape), group_src=s.root)
    elif call == "all_gather":
        outputs = [s.tensor(shape) for _ in range(s.size)]
        s.collective(dist.all_gather, tensor_list=outputs, tensor=s.input(shape))
    else:
        output, input = s.tensor((s.size, *shape)), s.input((s.size * 4, 3))
        s.collective(dist.all_to_all_single, output=output, input=input)


@kind("reduces", "members")
def repeated_tensor(s):
    tensor, is_root = s.tensor(), s.rank == s.root
    same, other = [tensor] * s.size, s.tensor()
    match s.pick("call", ["all_reduce", "all_gather", "gather", "scatter", "reduce_scatter"]):
        case "all_reduce":
            s.collective(dist.all_reduce_coalesced, tensors=[tensor, other, tensor], op=s.op)
        case "all_gather":
            s.collective(dist.all_gather, tensor_list=same, tensor=other)
        case "gather":
            outputs = same if is_root else []
            s.collective(dist.gather, tensor=other, gather_list=outputs, group_dst=s.root)
        case "scatter":
            inputs = same if is_root else []
            s.collective(dist.scatter, tensor=tensor, scatter_list=inputs, group_src=s.root)
        case "reduce_scatter":
            s.collective(dist.reduce_scatter, output=other, input_list=same, op=s.op, lazy=True)


# Objects


def an_object(s):
    return s.own.choice([None, "", s.rank, {"a": [1.5, b"x"]}, "long" * 3000, torch.ones(2)])


@kind()
def object_collective(s):
    s.flavour = "plain"
    objects, is_root = [an_object(s) for _ in range(s.size)], s.rank == s.root
    results, keywords = [None] * s.size, {"group": s.group}
    match s.pick("call", ["all_gather", "gather", "scatter", "broadcast"]):
        case "all_gather":
            s.call(dist.all_gather_object, results, objects[0], **keywords)
        case "gather":
            keywords |= s.peer("dst", s.root)
            s.call(dist.gather_object, objects[0], results if is_root else None, **keywords)
        case "scatter":
            keywords |= s.peer("src", s.root)
            s.call(dist.scatter_object_list, results, objects if is_root else None, **keywords)
        case "broadcast":
            s.call(dist.broadcast_object_list, objects, **keywords, **s.peer("src", s.root))
    s.note("objects", [objects, results])


@kind("members")
def send_objects(s):
    s.flavour = "plain"
    objects, receiver = [an_object(s), an_object(s)], (s.root + 1) % s.size
    keywords = dict(group=s.group, use_batch=s.pick("batch", [False, True]))
    to, source = s.peer("dst", receiver), s.peer("src", s.root)
    if s.rank == s.root != receiver:
        s.call(dist.send_object_list, objects, **keywords, **to)
    elif s.rank == receiver != s.root:
        s.note("source", s.call(dist.recv_object_list, objects, **keywords, **source))
    s.note("objects", objects)


# Messages


def a_tag(s):
    return s.integer(s.pick("tag", [0, 1, 77, 2**31 - 1]))


def a_source(s, rank):
    """Gloo cannot receive an empty tensor from any rank."""
    source = s.peer("src", rank)
    return source if 0 in s.shape else s.pick("from", {"one": source, "any": {}})


def neighbours(s):
    return (s.rank + 1) % s.size, (s.rank - 1) % s.size


@kind("dense", "peers")
def send_and_recv(s):
    after, before = neighbours(s)
    keywords = dict(group=s.group, tag=a_tag(s))
    to, source = s.peer("dst", after), a_source(s, before)
    sent, received = s.input(), s.tensor()
    if s.rank:
        s.note("source", s.call(dist.recv, received, **source, **keywords))
    s.note("result", s.call(dist.send, sent, **to, **keywords))
    if not s.rank:
        s.note("source", s.call(dist.recv, received, **source, **keywords))


@kind("dense", "peers")
def isend_and_irecv(s):
    after, before = neighbours(s)
    tags = s.pick("tags", [(0,), (3, 3), (1, 2, 1)])
    to, source = s.peer("dst", after), a_source(s, before)
    if not source:  # Gloo matches receives from any rank in no fixed order.
        tags = sorted(set(tags))
    for tag in tags:
        s.finish(s.call(dist.isend, s.input(), group=s.group, tag=tag, **to), lazy=True)
    for tag in sorted(tags, reverse=True):
        s.finish(s.call(dist.irecv, s.tensor(), group=s.group, tag=tag, **source), lazy=True)


@kind("dense", "peers")
def recv_into_another_tensor(s):
    """Only the shape may differ: another type or count is an error on tutti, by design."""
    after, before = neighbours(s)
    sent, count = s.input((4, 6)), 24
    s.finish(s.call(dist.isend, sent, group=s.group, group_dst=after), lazy=True)
    s.finish(s.call(dist.irecv, s.tensor((count,)), group=s.group, group_src=before), lazy=True)


@kind("dense", "peers")
def collective_between_irecv_and_send(s):
    after, before = neighbours(s)
    s.finish(s.call(dist.irecv, s.tensor(), group=s.group, **a_source(s, before)), lazy=True)
    dist.barrier(s.group)
    s.call(dist.send, s.input(), group=s.group, group_dst=after)


@kind("dense", "peers")
def recv_from_all(s):
    keywords, arrived = dict(group=s.group, tag=a_tag(s)), {}
    shape = s.shape if 0 not in s.shape else (5,)
    if s.rank != s.root:
        s.call(dist.send, s.values(shape), group_dst=s.root, **keywords)
        return
    for _ in range(s.size - 1):
        tensor = torch.zeros(shape, dtype=s.dtype)
        arrived[s.call(dist.recv, tensor, **keywords)] = tensor
    s.note("messages", sorted(arrived.items()))


@kind("dense", "peers", "compiles")
def batch_isend_irecv(s):
    operations, tag = [], a_tag(s)
    for distance in range(1, s.size):
        to, source = (s.peer("peer", (s.rank + d) % s.size) for d in (distance, -distance))
        operations.append(dist.P2POp(dist.isend, s.input(), group=s.group, tag=tag, **to))
        operations.append(dist.P2POp(dist.irecv, s.tensor(), group=s.group, tag=tag, **source))
    s.own.shuffle(operations)
    for work in s.call(dist.batch_isend_irecv, operations):
        s.finish(work, lazy=True)
