"""One step of a seeded program: its group, its tensors, its argument forms, and what it saw."""

import contextlib
import hashlib
import math
import random
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode

TIMEOUT = timedelta(seconds=60)
POLL_SECONDS = 5
GUARD = 0x55  # each byte of a storage that its view does not cover

SHAPES = [(), (0,), (1,), (7,), (12,), (1, 1), (4, 3), (2, 0, 3), (2, 3, 2, 2), (2,) * 9, (70, 61)]
LARGE_SHAPES = [(262144,), (512, 513), (4, 64, 32, 33)]
DTYPES = "float64 float16 bfloat16 int8 uint8 int32 int64 bool bool complex64 complex128".split()
RARE_DTYPES = "int16 uint16 uint32 uint64 complex32 float8_e4m3fn float8_e5m2".split()
OPERATORS = "SUM AVG PRODUCT MIN MAX BAND BOR BXOR".split()
LAYOUTS = "offset permuted strided padded expanded conjugate negative".split()
FLAVOURS = "parameter leaf computed inference subclass wrapper shared unaligned".split()
FLAVOURS += ["quantized", "meta", "fake"]
MODES = "no_grad inference_mode dispatch_mode meta_by_default another_thread".split()
INTEGERS = {"int": int, "int64": np.int64, "int32": np.int32, "tensor": torch.tensor}
SEQUENCES = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "tensor": torch.tensor,
    "numpy ints": lambda items: list(np.array(items)),
    "tensors": lambda items: list(torch.tensor(items)),
    "range": lambda items: ramp if list(ramp := _ramp(items)) == items else items,
}


def _ramp(items):
    return range(items[0], items[0] + len(items))


KINDS = {}


def kind(*traits):
    """Registers a kind of step, which is a function of a Step.

    reduces: it takes an operator.        rows: its tensors have at least one axis.
    dense: Gloo refuses odd views in it.  world: it does not run in subgroups.
    members: other ranks skip it.         peers: likewise, and so does a group of one.
    compiles: it also runs compiled.      compiled only: it does not run eagerly.
    """

    def register(function):
        KINDS[function.__name__] = function, traits
        return function

    return register


class Failed(str):
    """The error of a step, or of one question about it."""


class Subclass(torch.Tensor):
    pass


class OperatorLog(TorchDispatchMode):
    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if "c10d" in operator.namespace:
            self.names.append(str(operator))
        return operator(*arguments, **keywords or {})


def digest(value, with_values=True):
    """A form that is equal for equal results, and is short enough to print."""
    if isinstance(value, list | tuple):
        return type(value).__name__, *(digest(item, with_values) for item in value)
    if not isinstance(value, torch.Tensor):
        return value if isinstance(value, Failed) else repr(value)
    text = f"{type(value).__name__} {value.dtype} {tuple(value.shape)}"
    if value.is_meta or isinstance(value, FakeTensor) or not with_values:
        return text
    value = value.detach()
    if value.is_sparse:
        return text, value.is_coalesced(), digest(value._indices()), digest(value._values())
    value = value.int_repr() if value.is_quantized else value.resolve_conj().resolve_neg()
    flat = torch.empty(value.shape, dtype=value.dtype).copy_(value).view(-1)
    data = flat.view(torch.uint8).numpy()
    if value.dtype == torch.bool:
        data = data != 0  # Gloo adds bools as bytes, and so has several forms of true.
    return f"{text} {flat[:8].tolist()} {hashlib.sha1(data).hexdigest()[:8]}"


class Step:
    """All ranks make the same choices from `rng`. Only `own` differs between them.

    A `contiguous` step makes the same calls on the same values, but uses no odd views.
    """

    def __init__(self, key, groups, traits, compiler, contiguous):
        self.rng, self.own = random.Random(key), random.Random(f"{key} {dist.get_rank()}")
        self.choices, self.seen = {}, {}
        self.compiler, self.contiguous = compiler, contiguous
        self.holds_garbage = False
        self.is_async = self.pick("async", [False, True])
        self._tensors, self.pending = [], []
        self.group = self.pick("group", dict(groups[:2] if "world" in traits else groups))
        if isinstance(self.group, Exception):
            raise self.group
        self.is_member = self.group != dist.GroupMember.NON_GROUP_MEMBER
        self.rank = dist.get_rank(self.group)
        self.size = dist.get_world_size(self.group) if self.is_member else 1
        self.process_group = self.group or dist.group.WORLD
        self._choose_tensors(traits)
        self.root = self.choices["root"] = int(self.rng.random() * self.size)

    def _choose_tensors(self, traits):
        odds = 0.4 if self.compiler else 1
        self.shape = self.pick("shape", self.rarely("", SHAPES, [LARGE_SHAPES], 0.06))
        if "rows" in traits:
            self.shape = self.shape or (1,)
        dtypes = self.rarely("", DTYPES, [RARE_DTYPES], 0.08)
        self.dtype = getattr(torch, self.rarely("dtype", "float32", dtypes, 0.6 * odds))
        self.operator = None
        if "reduces" in traits:
            is_float = self.dtype.is_floating_point or self.dtype.is_complex
            self.operator = self.rarely("op", "SUM", OPERATORS[: 5 if is_float else 8], 0.7)
            self.op = getattr(dist.ReduceOp, self.operator)
            if self.pick("op type", ["RedOpType", "ReduceOp"]) == "ReduceOp":
                self.op = dist.ReduceOp(self.op)
        # With these, no result depends on the order of the ranks.
        specials = {None: [-0.0, math.inf, math.nan], "SUM": [-0.0, math.inf], "MAX": [-math.inf]}
        self.special = self.rarely("special", None, specials.get(self.operator, [None]), 0.15)
        if "dense" in traits:
            self.layout = self.rarely("layout", "plain", ["offset", "negative"], 0.3 * odds)
        else:
            self.layout = self.rarely("layout", "plain", LAYOUTS + ["mixed"] * 3, 0.5 * odds)
        self.flavour = self.rarely("flavour", "plain", FLAVOURS, 0.3 * odds)
        self.mode = self.rarely("mode", "plain", MODES, 0.2 * odds)

    def pick(self, name, options):
        choice = self.rng.choice(list(options))
        if name:
            self.choices[name] = choice
        return options[choice] if isinstance(options, dict) else choice

    def rarely(self, name, usual, others, odds):
        if self.rng.random() < odds:
            return self.pick(name, others)
        return usual

    # Arguments

    def integer(self, value):
        return self.rarely("integer", int, INTEGERS, 0.4)(value)

    def sequence(self, items):
        return self.rarely("sequence", list, SEQUENCES, 0.7)(items)

    def peer(self, name, rank):
        """The keyword for a rank of the group, such as dst or group_dst."""
        if self.pick("ranks", ["global", "in group"]) == "in group":
            return {f"group_{name}": self.integer(rank)}
        if self.group is not None and self.is_member:
            rank = dist.get_global_rank(self.group, rank)
        return {name: self.pick("integer", {"int": int, "int64": np.int64})(rank)}

    def counts(self):
        """counts[i][j] rows go from rank i to rank j."""
        rng = random.Random(self.rng.random())
        return [[rng.randrange(4) for _ in range(self.size)] for _ in range(self.size)]

    def rows(self, count):
        return count, *self.shape[1:]

    def joined(self, shape=None):
        """The shape of one tensor from each rank, joined along the first axis."""
        shape = shape or self.shape
        return self.size * shape[0], *shape[1:]

    # Tensors

    def values(self, shape):
        """Small integers, so that every sum, product and mean is exact in every float type."""
        rng, dtype = np.random.default_rng(self.own.getrandbits(32)), self.dtype
        low, high = (-2, 4) if self.operator else (-100, 100)
        if dtype == torch.bool:
            low, high = 0, 2
        elif not (dtype.is_floating_point or dtype.is_complex):
            low, high = -(2**63), 2**63  # Integers wrap, in any order.
        numbers = rng.integers(low, high, shape)
        if dtype.is_complex:
            numbers = numbers + 1j * rng.integers(low, high, shape)
        if self.special is not None and dtype.is_floating_point:
            numbers = np.where(numbers > 0, numbers, self.special)
        if self.operator == "AVG" and dtype != torch.bool:
            numbers = numbers * self.size
        return torch.from_numpy(np.asarray(numbers)).to(dtype)

    def input(self, shape=None):
        """A tensor that the call only reads."""
        return self.tensor(shape, is_written=False)

    def tensor(self, shape=None, is_written=True):
        values = self.values(self.shape if shape is None else shape)
        layout = self.layout
        if layout == "mixed":
            layout = self.own.choice(["plain", *LAYOUTS[:5]])
        if layout == "expanded" and values.dim() and values.numel() and not is_written:
            values = values[:1].expand(values.shape)
        with torch.inference_mode(self.flavour == "inference"):
            view, is_intact = _lay_out(values, "plain" if self.contiguous else layout)
            return self.watch(self.flavoured(view), is_intact)

    def tensors(self, count=None, is_written=True):
        return [self.tensor(None, is_written) for _ in range(count or self.size)]

    def watch(self, tensor, is_intact=lambda: True):
        version = None if tensor.is_inference() else tensor._version
        self._tensors.append((tensor, version, is_intact))
        return tensor

    def flavoured(self, tensor):
        has_gradient = tensor.is_floating_point() or tensor.is_complex()
        match self.flavour:
            case "parameter":
                return torch.nn.Parameter(tensor, has_gradient)
            case "leaf":
                return tensor.detach().requires_grad_(has_gradient)
            case "computed":
                return tensor.detach().requires_grad_(has_gradient).clone()
            case "subclass":
                return tensor.as_subclass(Subclass)
            case "wrapper":
                return AsyncCollectiveTensor(tensor)
            case "unaligned" if tensor.numel():
                memory = bytearray(tensor.nbytes + 1)
                flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=1)
                return flat.view(tensor.shape).copy_(tensor)
            case "shared":
                return tensor.share_memory_()
            case "quantized" if tensor.dtype == torch.float32:
                return torch.quantize_per_tensor(tensor, 0.5, 0, torch.qint8)
            case "meta":
                return tensor.to("meta")
            case "fake":
                return self._fake_mode.from_tensor(tensor)
        return tensor

    # Calls

    def call(self, function, *arguments, **keywords):
        """Calls the function in the step's modes, and through the step's compiler."""

        def call_and_wait():
            result = function(*arguments, **keywords)
            if "async_op" not in keywords:
                return result
            if keywords["async_op"] and result is not None:
                result.wait()

        def call_in_modes():
            with self.modes():
                if self.compiler:
                    return torch.compile(call_and_wait, backend=self.compiler)()
                return function(*arguments, **keywords)

        if self.mode != "another_thread":
            return call_in_modes()
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call_in_modes).result()

    @contextlib.contextmanager
    def modes(self):
        modes = {
            "no_grad": torch.no_grad,
            "inference_mode": torch.inference_mode,
            "dispatch_mode": lambda: OperatorLog(self.seen.setdefault("operators", [])),
            "meta_by_default": lambda: torch.device("meta"),
        }
        fake = self._fake_mode if self.flavour == "fake" else contextlib.nullcontext()
        with fake, modes.get(self.mode, contextlib.nullcontext)():
            yield

    def collective(self, function, *, lazy=False, **arguments):
        """Calls a function of torch.distributed. The arguments are in the order of its own."""
        names = list(arguments)
        count = self.pick("positional", range(len(names) + 1))
        count = min([count, *(i for i, name in enumerate(names) if name.startswith("group_"))])
        positional = [arguments.pop(name) for name in names[:count]]
        keywords = dict(group=self.group, async_op=self.is_async)
        self.finish(self.call(function, *positional, **arguments, **keywords), lazy)

    def note(self, name, value):
        self.seen[f"{name} {len(self.seen)}"] = value

    def finish(self, work, lazy=False):
        """Ends the work when the step ends. On Gloo, a `lazy` work ends only in its one `wait`."""
        lazy = lazy or self.flavour in ("meta", "fake")  # PyTorch answers these calls itself.
        endings = ["wait", "wait(timeout)", "wait(timeout=)", "unbox"]
        ending = self.pick("ending", endings + ([] if lazy else ["future", "then", "poll"]))
        if work is None:
            self.note("work", None)
        elif isinstance(work, torch._C.Future):  # as the coalesced functions return
            self.note("future", work.wait())
        else:
            self.pending.append((work, ending))

    def wait_for_all(self):
        self.own.shuffle(self.pending)
        while self.pending:
            work, ending = self.pending.pop()
            self.note(ending, _end(work, ending))
            for name, question in QUESTIONS.items():
                self.ask(name, question, work)

    def ask(self, name, question, *arguments):
        try:
            self.note(name, question(*arguments))
        except Exception as error:
            self.note(name, Failed(repr(error)[:200]))

    def run(self, kind):
        self._fake_mode = FakeTensorMode() if self.flavour == "fake" else None
        if self.compiler:
            torch.compiler.reset()
        kind(self)
        self.wait_for_all()
        for tensor, version, is_intact in self._tensors:
            self.note("tensor", tensor)
            self.note("storage around it is intact", is_intact())
            # A new version makes a backward pass fail, if that has saved the tensor.
            self.ask("version is kept", _require, version is None or tensor._version == version)
        return {name: digest(value, not self.holds_garbage) for name, value in self.seen.items()}


def _lay_out(values, layout):
    """A view with the values, and a check of the rest of its storage.

    Gloo takes many views for contiguous, so the storage has room for that mistake.
    """
    shape, count = values.shape, values.numel()
    length = (count if layout == "plain" else 3 * count + 3) * values.itemsize
    storage = torch.full((length,), GUARD, dtype=torch.uint8).view(values.dtype)
    strides, offset = [math.prod(shape[i + 1 :]) for i in range(len(shape))], 0
    if layout == "offset":
        offset = 3
    elif layout == "permuted" and len(shape) == 4:
        strides = torch.empty(shape, device="meta", memory_format=torch.channels_last).stride()
    elif layout == "permuted":
        strides = [math.prod(shape[:i]) for i in range(len(shape))]
    elif layout == "strided":
        strides = [2 * stride for stride in strides]
    elif layout == "padded" and shape:
        strides[0] += 1
    elif layout == "expanded" and shape and values.stride(0) == 0:
        strides[0], values = 0, values[:1]
    view = storage.as_strided(shape, strides, offset).detach()
    if layout == "conjugate":
        view = view.conj()
    elif layout == "negative" and view.dtype in (torch.float32, torch.float64):
        view = torch._neg_view(view)
    (view if values.shape == shape else view[:1]).copy_(values)

    def is_intact():
        if layout == "plain":
            return True
        width = values.itemsize
        data = storage.view(torch.uint8).clone()
        data.as_strided((*shape, width), (*(s * width for s in strides), 1), offset * width).fill_(
            GUARD
        )
        return bool((data == GUARD).all())

    return view, is_intact


def _end(work, ending):
    match ending:
        case "wait":
            return work.wait()
        case "wait(timeout)":
            return work.wait(TIMEOUT)
        case "wait(timeout=)":
            return work.wait(timeout=TIMEOUT)
        case "unbox":
            return dist.Work.unbox(work.boxed()).wait()
        case "poll":
            _poll(work.is_completed)
            return work.wait()
    future = work.get_future()
    value = (future.then(lambda done: done.value()) if ending == "then" else future).wait()
    at_once = digest(value)
    work.wait()  # Gloo completes a work only after its future.
    _require(at_once == digest(value))
    return value


def _poll(is_done):
    deadline = time.monotonic() + POLL_SECONDS
    while not is_done():
        _require(time.monotonic() < deadline)
        time.sleep(0.0005)


def _require(condition):
    """Nothing that fails on Gloo is compared, so only a yes there binds tutti."""
    if not condition:
        raise AssertionError("the answer is no")
    return True


# What a work that has ended is asked. Gloo's lazy works claim never to be completed.
QUESTIONS = {
    "is_completed": lambda work: _require(work.is_completed()),
    "is_success": lambda work: work.is_success(),
    "exception": lambda work: work.exception(),
    "synchronize": lambda work: work.synchronize(),
    "block_current_stream": lambda work: work.block_current_stream(),
    "result": lambda work: work.result(),
    "get_future": lambda work: work.get_future().wait(),
    "get_future_result": lambda work: work.get_future_result().wait(),
    "source_rank": lambda work: work.source_rank(),
    "_source_rank": lambda work: work._source_rank(),
    "unboxed result": lambda work: dist.Work.unbox(work.boxed()).result(),
    "unboxed future": lambda work: dist.Work.unbox(work.boxed()).get_future().wait(),
}
