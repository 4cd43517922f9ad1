"""The public types. A result has the type of the input, and async_op wraps it in a Work."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Self, TypeAlias, TypeVar, Unpack, overload

from tutti._arrays import ShapeLike
from tutti._calls import CallOptions, CollectiveOptions, blocks
from tutti._dispatch import empty
from tutti._errors import (
    Aborted,
    Error,
    InvalidArgument,
    Mismatch,
    PeerLost,
    PickleError,
    SystemFailure,
    Timeout,
    Unsupported,
)
from tutti._fused import Weights
from tutti._init import create_ticket
from tutti._work import Work

__all__ = [
    "Aborted",
    "Error",
    "Group",
    "InvalidArgument",
    "Mismatch",
    "PeerLost",
    "PickleError",
    "SystemFailure",
    "Threads",
    "Timeout",
    "Unsupported",
    "Weights",
    "Work",
    "blocks",
    "create_ticket",
    "empty",
    "init",
]
__version__: str

_A = TypeVar("_A")
_T = TypeVar("_T")
_Rows: TypeAlias = Sequence[int] | None

def init(strict: bool = False, **settings: object) -> Group: ...

class Threads:
    size: int
    def __init__(self, size: int, **settings: object) -> None: ...
    def run(self, function: Callable[[Group], _T]) -> list[_T]: ...
    def abort(self, reason: object = ...) -> None: ...
    @property
    def aborted(self) -> bool: ...
    def on_abort(self, callback: Callable[[], object]) -> None: ...

class Group:
    rank: int
    size: int
    @overload
    def allreduce(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A: ...
    @overload
    def allreduce(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A]: ...
    @overload
    def reduce(
        self,
        x: _A,
        op: str = "sum",
        root: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A | None: ...
    @overload
    def reduce(
        self,
        x: _A,
        op: str = "sum",
        root: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A | None]: ...
    @overload
    def broadcast(
        self,
        x: _A,
        root: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A: ...
    @overload
    def broadcast(
        self,
        x: _A,
        root: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A]: ...
    @overload
    def reduce_scatter(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A: ...
    @overload
    def reduce_scatter(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A]: ...
    @overload
    def barrier(
        self, *, async_op: Literal[False] = False, **options: Unpack[CollectiveOptions]
    ) -> None: ...
    @overload
    def barrier(
        self, *, async_op: Literal[True], **options: Unpack[CollectiveOptions]
    ) -> Work[None]: ...
    @overload
    def allgather(
        self,
        x: _A,
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A: ...
    @overload
    def allgather(
        self,
        x: _A,
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A]: ...
    @overload
    def gather(
        self,
        x: _A,
        root: int = 0,
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A | None: ...
    @overload
    def gather(
        self,
        x: _A,
        root: int = 0,
        out: _A | None = None,
        *,
        rows: _Rows = None,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A | None]: ...
    @overload
    def scatter(
        self,
        x: object,
        root: int = 0,
        out: object = None,
        *,
        rows: _Rows = None,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> Any: ...
    @overload
    def scatter(
        self,
        x: object,
        root: int = 0,
        out: object = None,
        *,
        rows: _Rows = None,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[Any]: ...
    @overload
    def alltoall(
        self,
        x: _A,
        out: _A | None = None,
        *,
        send_rows: _Rows = None,
        recv_rows: _Rows = None,
        async_op: Literal[False] = False,
        **options: Unpack[CollectiveOptions],
    ) -> _A: ...
    @overload
    def alltoall(
        self,
        x: _A,
        out: _A | None = None,
        *,
        send_rows: _Rows = None,
        recv_rows: _Rows = None,
        async_op: Literal[True],
        **options: Unpack[CollectiveOptions],
    ) -> Work[_A]: ...
    @overload
    def scan(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        exclusive: bool = False,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> _A: ...
    @overload
    def scan(
        self,
        x: _A,
        op: str = "sum",
        out: _A | None = None,
        *,
        exclusive: bool = False,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[_A]: ...
    @overload
    def broadcast_object(
        self,
        obj: object = None,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    @overload
    def broadcast_object(
        self,
        obj: object = None,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[Any]: ...
    @overload
    def gather_object(
        self,
        obj: _T,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> list[_T] | None: ...
    @overload
    def gather_object(
        self, obj: _T, root: int = 0, *, async_op: Literal[True], **options: Unpack[CallOptions]
    ) -> Work[list[_T] | None]: ...
    @overload
    def allgather_object(
        self, obj: _T, *, async_op: Literal[False] = False, **options: Unpack[CallOptions]
    ) -> list[_T]: ...
    @overload
    def allgather_object(
        self, obj: _T, *, async_op: Literal[True], **options: Unpack[CallOptions]
    ) -> Work[list[_T]]: ...
    @overload
    def scatter_object(
        self,
        objects: Iterable[object] | None = None,
        root: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    @overload
    def scatter_object(
        self,
        objects: Iterable[object] | None = None,
        root: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[Any]: ...
    @overload
    def send(
        self,
        x: object,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> None: ...
    @overload
    def send(
        self,
        x: object,
        dst: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[None]: ...
    @overload
    def recv(
        self,
        shape: ShapeLike,
        dtype: object,
        src: int,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    @overload
    def recv(
        self,
        shape: ShapeLike,
        dtype: object,
        src: int,
        tag: int = 0,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[Any]: ...
    @overload
    def recv_like(
        self,
        x: _A,
        src: int,
        tag: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> _A: ...
    @overload
    def recv_like(
        self,
        x: _A,
        src: int,
        tag: int = 0,
        out: _A | None = None,
        *,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[_A]: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: int | None,
        src: int | None,
        tag: int = 0,
        out: object = None,
        *,
        recv_tag: int | None = None,
        like: object = None,
        any_shape: bool = False,
        async_op: Literal[False] = False,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    @overload
    def sendrecv(
        self,
        x: object,
        dst: int | None,
        src: int | None,
        tag: int = 0,
        out: object = None,
        *,
        recv_tag: int | None = None,
        like: object = None,
        any_shape: bool = False,
        async_op: Literal[True],
        **options: Unpack[CallOptions],
    ) -> Work[Any]: ...
    def matmul_reduce_scatter(
        self,
        a: _A,
        b: _A | Weights,
        bias: Any = None,
        row_scale: Any = None,
        column_scale: Any = None,
        out_dtype: Any = None,
        mode: str = "auto",
        *,
        bias_place: str = "after_sum",
        tiles: int | None = None,
        out: _A | None = None,
        **options: Unpack[CallOptions],
    ) -> _A: ...
    def split(self, color: int | None, key: int = 0, **settings: object) -> Group | None: ...
    @property
    def active(self) -> tuple[bool, ...]: ...
    def admit(self) -> list[int]: ...
    def ticket(self) -> str: ...
    def shrink(self, **settings: object) -> Group: ...
    def abort(self, reason: object = ...) -> None: ...
    @property
    def aborted(self) -> bool: ...
    def on_abort(self, callback: Callable[[], object]) -> None: ...
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None: ...
