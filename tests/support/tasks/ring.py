"""Runs PyTorch's ring attention on CPU ranks."""

import torch
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental._context_parallel import _attention as ring


class _RingOnCpu(torch.autograd.Function):
    """PyTorch's own ring, around the CPU's attention kernel, for which PyTorch does not register it."""

    @staticmethod
    def forward(ctx, group, query, key, value, scale):
        ctx.group, ctx.scale, kernel = group, scale, torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        output, sums = ring._templated_ring_attention(group, 2, kernel, query, key, value, True, scale=scale)
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx, gradient):
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        found = ring._templated_ring_attention_backward(
            ctx.group, 2, kernel, gradient, "grad_out", *ctx.saved_tensors, True, dropout_p=0, scale=ctx.scale
        )
        return None, *found, None


def use_ring_on_cpu():
    usual = torch.nn.functional.scaled_dot_product_attention

    def attention(query, key, value, *args, scale=None, **kwargs):
        if not isinstance(query, DTensor):
            return usual(query, key, value, *args, scale=scale, **kwargs)
        assert kwargs["is_causal"] and kwargs["attn_mask"] is None
        parts = (each.to_local() for each in (query, key, value))
        output = _RingOnCpu.apply(query.device_mesh.get_group(), *parts, scale)
        return DTensor.from_local(output, query.device_mesh, query.placements)

    attention.__name__ = usual.__name__
    torch.nn.functional.scaled_dot_product_attention = attention
