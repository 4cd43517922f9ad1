"""tutti.torch.matmul_reduce_scatter, against the same layer in one process."""

import pytest
import torch
import torch.distributed as dist
from ranks import on_processes, on_torch
from test_torch_functions import by_autograd, compiled, draw
from torch.testing import assert_close

import tutti
import tutti.torch as tt

WHOLE = draw(1, 5, 7).float(), draw(2, 7, 3).float(), draw(3, 3).float()


def whole_loss(a, b, bias):
    return (a @ b + bias).sin().sum()


def share(a, b, bias, rank):
    inner = slice(*tutti.blocks(7, 2)[rank])
    return a[:, inner], b[inner], bias


def split_loss(a, b, bias):
    return tt.allreduce(tt.matmul_reduce_scatter(a, b, bias).sin().sum())


def test_gradients_are_those_of_one_process():
    def rank(rank, size):
        expected = share(*torch.func.grad(whole_loss, (0, 1, 2))(*WHOLE), rank)
        for gradients in [
            by_autograd(split_loss),
            torch.func.grad(split_loss, (0, 1, 2)),
            by_autograd(compiled(split_loss)),
        ]:
            assert_close(tuple(gradients(*share(*WHOLE, rank))), expected)

        def with_a_bias_each(a, b, bias):
            y = tt.matmul_reduce_scatter(a, b, bias[None] / 2, bias_place="before_scaling")
            return tt.allreduce(y.sin().sum())

        assert_close(by_autograd(with_a_bias_each)(*share(*WHOLE, rank))[2], expected[2] / 2)

    on_torch(2, rank)


def test_forward_mode_second_derivatives_and_vmap():
    def rank(group):
        a, b, bias = mine = share(*WHOLE, group.rank)
        assert_close(
            torch.func.jvp(split_loss, mine, mine), torch.func.jvp(whole_loss, WHOLE, WHOLE)
        )
        only_b = torch.func.jvp(lambda b: tt.matmul_reduce_scatter(a, b), (b,), (b,))
        assert_close(only_b[1], only_b[0])

        def curvature(loss, total, a, b, bias):
            slope = torch.func.grad(loss)
            return torch.func.grad(lambda b: total(slope(a, b, bias).square().sum()))(b)

        expected = share(WHOLE[0], curvature(whole_loss, lambda x: x, *WHOLE), None, group.rank)
        assert_close(curvature(split_loss, tt.allreduce, *mine), expected[1], rtol=1e-4, atol=1e-4)
        batch = torch.stack([a, 2 * a], 2)
        assert_close(
            torch.vmap(split_loss, (2, None, None))(batch, b, bias),
            torch.stack([whole_loss(scale * WHOLE[0], *WHOLE[1:]) for scale in (1, 2)]),
        )

    on_processes(2, rank)


def test_narrow_floats_int8_and_prepared_weights_on_a_process_group():
    def rank(rank, size):
        pair = dist.new_group([0, 2])
        if rank == 1:
            return
        a, b, bias = (x.mul(3).round() for x in WHOLE)
        rows = slice(*tutti.blocks(5, 2)[rank // 2])
        total = 2 * (a @ b)[rows]
        for dtype in torch.float16, torch.bfloat16:
            x, weight = a.to(dtype).requires_grad_(), b.T.to(dtype).contiguous().requires_grad_()
            y = tt.matmul_reduce_scatter(x, weight.T, bias, out_dtype=torch.float32, group=pair)
            assert_close(y, total + bias)
            y.sum().backward()
            assert_close(x.grad, b.sum(1).expand(5, 7).to(dtype))
            assert_close(weight.grad, a.sum(0).expand(3, 7).to(dtype))
            prepared = tutti.Weights(weight.T)
            with pytest.raises(tutti.Unsupported, match="no gradient"):
                tt.matmul_reduce_scatter(x, prepared, group=pair)
            with torch.no_grad():
                assert_close(tt.matmul_reduce_scatter(x, prepared, group=pair), total.to(dtype))

        def quantised(a, b):
            return tt.matmul_reduce_scatter(a, b, column_scale=bias, mode="host", group=pair)

        for function in quantised, compiled(quantised):
            assert_close(function(a.to(torch.int8), b.to(torch.int8)), total * bias)

    on_torch(3, rank)
