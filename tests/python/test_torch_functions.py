"""The differentiable collectives, under autograd, torch.func and torch.compile."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_processes, on_threads, on_torch
from test_torch_operations import BACKENDS
from torch.testing import assert_close

import tutti
import tutti.torch as tt


def draw(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def test_the_gradient_rule():
    def rank(group):
        x = draw(group.rank, 4, 2).requires_grad_()
        total = sum(draw(other, 4, 2) for other in range(3))

        def gradient(y, cotangent):
            return torch.autograd.grad(y, x, cotangent)[0]

        assert_close(gradient(tt.allreduce(x, group).square().sum(), None), 2 * total)
        cotangent = draw(9 + group.rank, 12, 2)
        assert_close(gradient(tt.allgather(x, group), cotangent), cotangent[4 * group.rank :][:4])
        lo, hi = tutti.blocks(4, 3)[group.rank]
        mine = tt.reduce_scatter(x, group)
        assert_close(mine, total[lo:hi])
        assert_close(gradient(mine, draw(9, 4, 2)[lo:hi]), draw(9, 4, 2))
        assert_close(gradient(tt.replicated(x, group), x.detach()), total)
        assert tt.allgather(x.sum(), group).shape == (3,)

    on_threads(3, rank)


def split_loss(x, first, second, group, rows):
    """A layer whose weights are cut among the ranks, in two ways."""
    hidden = torch.tanh(tt.replicated(x, group) @ first)
    mine = tt.reduce_scatter(hidden @ second, group, rows=rows).sin()
    return tt.allgather(mine, group, rows=rows).square().sum() + tt.allreduce(hidden.sum(), group)


def whole_loss(x, first, second):
    hidden = torch.tanh(x @ first)
    return (hidden @ second).sin().square().sum() + hidden.sum()


def check_against_one_process(transform, group, rank):
    """transform(loss) gives the gradients of all three arguments."""
    whole = draw(1, 5, 3), draw(2, 3, 4), draw(3, 4, 2)
    expected = torch.func.grad(whole_loss, (0, 1, 2))(*whole)
    cut = slice(2 * rank, 2 * rank + 2)
    actual = transform(lambda *arguments: split_loss(*arguments, group, [1, 4]))(
        whole[0], whole[1][:, cut], whole[2][cut]
    )
    assert_close(tuple(actual), (expected[0], expected[1][:, cut], expected[2][cut]))


def by_autograd(loss):
    def gradients(*arguments):
        leaves = [x.clone().requires_grad_() for x in arguments]
        return torch.autograd.grad(loss(*leaves), leaves)

    return gradients


def compiled(function, backend="aot_eager", **keywords):
    return torch.compile(function, backend=backend, fullgraph=True, **keywords)


def test_gradients_are_those_of_one_process():
    def rank(group):
        for transform in [
            by_autograd,
            lambda loss: torch.func.grad(loss, (0, 1, 2)),
            lambda loss: torch.func.jacrev(loss, (0, 1, 2)),
            lambda loss: by_autograd(compiled(loss)),
            lambda loss: compiled(torch.func.grad(loss, (0, 1, 2))),
        ]:
            check_against_one_process(transform, group, group.rank)

    on_processes(2, rank)


def test_inductor():
    def rank(rank, size):
        check_against_one_process(lambda loss: by_autograd(compiled(loss, "inductor")), None, rank)

    on_torch(2, rank)


def test_forward_mode_and_second_derivatives():
    def rank(group):
        x = draw(group.rank, 3)
        _, tangent = torch.func.jvp(lambda x: tt.allgather(x, group), (x,), (x * 2,))
        assert_close(tangent, 2 * torch.cat([draw(0, 3), draw(1, 3)]))
        first = torch.func.grad(lambda x: tt.allreduce(x, group).pow(3).sum())
        assert_close(torch.func.grad(lambda x: first(x).sum())(x), 6 * (draw(0, 3) + draw(1, 3)))

    on_processes(2, rank)


def test_vmap_equals_one_call_on_the_batch():
    def rank(group):
        batch = draw(group.rank, 5, 3, 2)
        for function in (tt.allreduce, tt.allgather, tt.reduce_scatter):
            one_by_one = torch.stack([function(x) for x in batch])
            assert_close(torch.vmap(function)(batch), one_by_one)
            # The batch may lie along another axis on each rank.
            moved = batch.movedim(0, 2 * group.rank)
            assert_close(torch.vmap(function, in_dims=2 * group.rank)(moved), one_by_one)
            assert_close(compiled(torch.vmap(function))(batch), one_by_one)
        assert_close(
            torch.vmap(torch.vmap(torch.vmap(tt.allreduce)))(batch), group.allreduce(batch)
        )
        each = torch.vmap(torch.func.grad(lambda x: tt.allreduce(x).square().sum()))(batch)
        assert_close(each, 2 * group.allreduce(batch))

    on_processes(2, rank)


def test_a_compiled_function_communicates_on_every_call():
    def rank(group):
        def function(x):
            tt.allreduce(x)  # unused here, but rank 1 waits for it
            return tt.allreduce(torch.ones(2)), tt.allreduce(torch.ones(2)), tt.allgather(x)

        function = compiled(function, dynamic=True)
        for step in range(2, 5):
            x = torch.full((step,), 1.0 + group.rank)
            if group.rank == 0:
                results = [y.tolist() for y in function(x)]
                assert results == [[step + 1] * 2, [1 - step] * 2, [1] * step + [2] * step]
            else:
                assert group.allreduce(x).tolist() == [3] * step
                group.allreduce(torch.full((2,), float(step)))
                group.allreduce(torch.full((2,), -float(step)))
                group.allgather(x, rows=[step, step])

    on_processes(2, rank)


@pytest.mark.parametrize("backend", BACKENDS)
def test_process_groups(backend):
    def rank(rank, size):
        pair = dist.new_group([0, 2])
        x = torch.tensor([rank + 1.0])
        assert tt.allreduce(x) == 6
        if rank != 1:
            assert tt.allreduce(x, pair) == 4
            assert compiled(lambda x: tt.allgather(x, pair))(x).tolist() == [1, 3]
        with pytest.raises(tutti.InvalidArgument, match="backend is gloo, not tutti"):
            tt.allreduce(x, dist.new_group(backend="gloo"))
        dist.barrier()

    on_torch(3, rank, backend)
