"""Kinds of step that call a group's own methods, functional collectives and compiled code."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch._C import _distributed_c10d as c10d
from torch_calls import a_tag, neighbours, splits
from torch_steps import TIMEOUT, kind

# The methods of a ProcessGroup, and of its Backend


def method(s, name, options, *arguments, lazy=False, short=None, **fields):
    """Calls a method with options, with none, or in the `short` overload that has a timeout."""
    group = s.process_group
    if s.flavour not in ("meta", "fake") and s.rarely("object", "", ["backend"], 0.15):
        group = group._get_backend(torch.device("cpu"))
        s.mode = "plain"  # No mode sees a call that does not pass through the dispatcher.
    options, keywords = options(), {}
    for field, value in fields.items():
        setattr(options, field, value)
    if s.pick("timeout", [False, True]):
        options.timeout = keywords["timeout"] = TIMEOUT
    if hasattr(options, "asyncOp"):
        options.asyncOp = s.is_async
    arguments = [
        s.pick("lists", {"list": list, "tuple": tuple})(item) if isinstance(item, list) else item
        for item in arguments
    ]
    forms = [
        "options",
        "opts=",
        *([] if fields else ["default"]),
        *(["short", "short="] * bool(short)),
    ]
    match s.pick("form", forms):
        case "options":
            work = s.call(getattr(group, name), *arguments, options)
        case "opts=":
            work = s.call(getattr(group, name), *arguments, opts=options)
        case "default":
            work = s.call(getattr(group, name), *arguments)
        case "short":
            work = s.call(getattr(group, name), *short.values(), *keywords.values())
        case "short=":
            work = s.call(getattr(group, name), **short, **keywords)
    s.finish(work, lazy)


@kind("reduces", "members")
def method_allreduce(s):
    tensors = s.tensors(s.pick("count", [1, 1, 2]))
    if s.operator == "PRODUCT" and len(tensors) > 1:
        s.op = dist.ReduceOp.MAX  # So many factors would not be exact.
    short = s.pick("of", {"list": {"tensors": tensors}, "one": {"tensor": tensors[0]}})
    method(
        s, "allreduce", c10d.AllreduceOptions, tensors, short=short | {"op": s.op}, reduceOp=s.op
    )


@kind("reduces", "members")
def method_reduce(s):
    s.holds_garbage = s.rank != s.root
    tensor, root = s.tensor(), s.integer(s.root)
    short = dict(tensor=tensor, root=root, op=s.op)
    method(s, "reduce", c10d.ReduceOptions, [tensor], short=short, rootRank=root, reduceOp=s.op)


@kind("members")
def method_broadcast(s):
    tensors, root = s.tensors(s.pick("count", [1, 1, 3])), s.integer(s.root)
    fields = dict(rootRank=root, rootTensor=s.pick("root tensor", range(len(tensors))))
    short = dict(tensor=tensors[0], root=root)
    method(s, "broadcast", c10d.BroadcastOptions, tensors, short=short, **fields)


@kind("members")
def method_allgather(s):
    count = s.pick("count", [1, 1, 2])
    outputs, inputs = [s.tensors(count * s.size) for _ in range(count)], s.tensors(count, False)
    short = dict(output_tensors=outputs[0], input_tensor=inputs[0]) if count == 1 else None
    method(s, "allgather", c10d.AllgatherOptions, outputs, inputs, short=short)


@kind("members")
def method_gather_or_scatter(s):
    one, many = s.tensor(), s.tensors() if s.rank == s.root else []
    lists, root = [many] if many else [], s.integer(s.root)
    if s.pick("call", ["gather", "scatter"]) == "gather":
        short = dict(output_tensors=many, input_tensor=one, root=root)
        method(s, "gather", c10d.GatherOptions, lists, [one], short=short, rootRank=root)
    else:
        short = dict(output_tensor=one, input_tensors=many, root=root)
        method(s, "scatter", c10d.ScatterOptions, [one], lists, short=short, rootRank=root)


@kind("reduces", "members")
def method_reduce_scatter(s):
    output, inputs = s.tensor(), s.tensors(is_written=False)
    keywords = dict(short=dict(output=output, input=inputs, op=s.op), reduceOp=s.op, lazy=True)
    method(s, "reduce_scatter", c10d.ReduceScatterOptions, [output], [inputs], **keywords)


@kind("reduces", "rows", "members")
def method_on_single_tensors(s):
    part, whole = s.tensor(), s.tensor(s.joined())
    gathers = {
        "_allgather_base": (whole, part),
        "allgather_into_tensor_coalesced": ([whole], [part]),
    }
    scatters = {
        "_reduce_scatter_base": (part, whole),
        "reduce_scatter_tensor_coalesced": ([part], [whole]),
    }
    name = s.pick("call", [*gathers, *scatters, "allreduce_coalesced"])
    if name in gathers:
        method(s, name, c10d.AllgatherOptions, *gathers[name])
    elif name in scatters:
        method(s, name, c10d.ReduceScatterOptions, *scatters[name], reduceOp=s.op, lazy=True)
    else:
        method(s, name, c10d.AllreduceCoalescedOptions, [part, whole], reduceOp=s.op)


@kind("dense", "members")
def method_alltoall_base(s):
    received, sent = splits(s)
    short = dict(output=s.tensor(s.rows(sum(received))), input=s.input(s.rows(sum(sent))))
    short |= dict(output_split_sizes=s.sequence(received), input_split_sizes=s.sequence(sent))
    method(s, "alltoall_base", c10d.AllToAllOptions, *short.values(), short=short)


@kind("members")
def method_barrier(s):
    if s.pick("call", ["barrier", "barrier", "monitored_barrier"]) == "barrier":
        method(s, "barrier", c10d.BarrierOptions)
    else:
        s.note("result", s.call(s.process_group.monitored_barrier, TIMEOUT, wait_all_ranks=True))
    s.finish(s.call(s.process_group.barrier, timeout=TIMEOUT))


@kind("dense", "peers")
def method_send_and_recv(s):
    after, before = map(s.integer, neighbours(s))
    group, tag, sent, received = s.process_group, a_tag(s), [s.input()], [s.tensor()]
    form = s.pick("form", ["positional", "keywords", "any source"])
    if form == "keywords":
        s.finish(s.call(group.send, tensors=sent, dstRank=after, tag=tag), lazy=True)
        s.finish(s.call(group.recv, tensors=received, srcRank=before, tag=tag), lazy=True)
        return
    s.finish(s.call(group.send, sent, after, tag), lazy=True)
    if form == "positional" or 0 in s.shape:
        s.finish(s.call(group.recv, received, before, tag), lazy=True)
    else:
        s.finish(s.call(group.recv_anysource, received, tag), lazy=True)


@kind("members")
def describe_group(s):
    group = s.process_group
    s.note("ranks", [group.rank(), group.size(), dist.get_process_group_ranks(group)])
    s.note("description", [group.group_desc, group.bound_device_id])
    s.note("unboxed size", dist.ProcessGroup.unbox(group.boxed()).size())
    s.note("by name", c10d._resolve_process_group(group.group_name).rank())
    s.note("store", group.get_group_store().check(["absent"]))
    s.note("has hooks", group._has_hooks())
    s.ask("sequence number", lambda: type(group._get_sequence_number_for_group()))
    s.ask("set_timeout", group.set_timeout, TIMEOUT)


# Functional collectives, with their gradients


def backward(s, results, inputs):
    results = list(results) if isinstance(results, list | tuple) else [results]
    results = [functional.wait_tensor(result) for result in results]
    results = [r.wait() if isinstance(r, functional.AsyncCollectiveTensor) else r for r in results]
    s.note("results", results)
    if s.flavour in ("leaf", "parameter") and all(result.requires_grad for result in results):
        gradients = [s.values(result.shape) for result in results]
        s.note("gradients", torch.autograd.grad(results, inputs, gradients, allow_unused=True))


@kind("reduces", "dense", "members", "compiles")
def functional_collective(s):
    s.flavour = s.rarely("flavour", s.flavour, ["leaf"], 0.3)
    op, (received, sent) = s.operator.lower(), splits(s)
    x, whole, uneven = s.input(s.rows(2)), s.input(s.rows(2 * s.size)), s.input(s.rows(sum(sent)))
    calls = {
        "all_reduce": (x, op),
        "all_reduce_coalesced": ([x, whole], op),
        "broadcast": (x, s.root),
        "all_gather_tensor": (x, s.pick("axis", [0, x.dim() - 1])),
        "all_gather_into_tensor_coalesced": ([x, whole],),
        "reduce_scatter_tensor": (whole, op, 0),
        "reduce_scatter_tensor_coalesced": ([whole, whole], op, [0, 0]),
        "all_to_all_single": (uneven, received, sent),
        "permute_tensor": (s.input((6,)), [(rank + 1) % s.size for rank in range(s.size)]),
    }
    name = s.pick("call", list(calls))
    group = s.pick("named by", {"group": s.process_group, "name": s.process_group.group_name})
    backward(s, s.call(getattr(functional, name), *calls[name], group), [x, whole, uneven])


@kind("reduces", "dense", "world")
def differentiable_collective(s):
    """In a subgroup, PyTorch's backward passes confuse the global ranks with the group's."""
    s.flavour = s.rarely("flavour", s.flavour, ["leaf"], 0.8)
    s.mode = "plain" if s.mode == "dispatch_mode" else s.mode  # PyTorch gives Gloo other operators.
    root, (received, sent) = dist.get_global_rank(s.process_group, s.root), splits(s)
    x, many, uneven = s.input(), s.tensors(is_written=False), s.input(s.rows(sum(sent)))
    calls = {
        "all_reduce": (x, s.op),
        "broadcast": (x, root),
        "all_gather": (x,),
        "gather": (x, root),
        "scatter": (many, root),
        "reduce_scatter": (s.values(s.shape), many, s.op),
        "all_to_all": ([s.values(s.shape) for _ in many], many),
        "all_to_all_single": (s.values(s.rows(sum(received))), uneven, received, sent),
    }
    name = s.pick("call", list(calls))
    result = s.call(getattr(differentiable, name), *calls[name], group=s.process_group)
    backward(s, result, [x, *many, uneven])


# Compiled code in which each call depends on the one before


def link(name, x, group, size, root):
    if name == "all_reduce":
        dist.all_reduce(x, group=group)
    elif name == "async all_reduce":
        work = dist.all_reduce(x, dist.ReduceOp.MAX, group, async_op=True)
        work.wait()
    elif name == "broadcast":
        dist.broadcast(x, group=group, group_src=root)
    elif name == "gather and scatter":
        whole = x.new_empty(size * len(x), *x.shape[1:])
        dist.all_gather_into_tensor(whole, x, group)
        dist.reduce_scatter_tensor(x, whole.flip(0), group=group)
    elif name == "functional":
        x = functional.all_reduce(x, "sum", group)
    else:
        torch._dynamo.graph_break()
    return x + 1


@kind("reduces", "members", "compiled only")
def chain(s):
    s.dtype, s.operator, s.flavour, s.mode = torch.float32, "SUM", "plain", "plain"
    links = ["all_reduce", "async all_reduce", "broadcast", "gather and scatter", "functional"]
    names = s.choices["links"] = s.rng.sample([*links, "graph break"], 4)
    group, size, root = s.process_group, s.size, s.root

    def function(x):
        for name in names:
            x = link(name, x, group, size, root)
        return x

    for _ in range(2):  # The second call runs the code that the first has compiled.
        s.note("result", s.call(function, s.values((4, 3))))
