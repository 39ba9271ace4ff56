"""Tasks that tests run inside a rank that emulates its peers."""

import time
import weakref

import torch
import torch.distributed as dist

from autotune_worker.emulation import NotEmulated
from autotune_worker.training.group import join


def values(rank, _):
    join(rank)
    own, found = torch.tensor([1.0, 2.0]), {}
    reductions = {"sum": {}, "max": {"op": dist.ReduceOp.MAX}, "subgroup sum": {"group": dist.new_group([0, 2])}}
    for name, options in reductions.items():
        dist.all_reduce(tensor := own.clone(), **options)
        found[name] = tensor.tolist()
    dist.all_gather_into_tensor(whole := torch.full((8,), torch.nan), own)
    found["gathered"] = whole.tolist()
    whole[2:] = torch.nan
    dist.all_gather_into_tensor(whole, whole[:2], async_op=True).wait()
    found["gathered in place"] = whole.tolist()
    dist.all_gather_object(found.setdefault("gathered objects", [None] * 4), "x")
    dist.reduce_scatter_tensor(part := torch.full((2,), torch.nan), torch.arange(8.0))
    found["scattered"] = part.tolist()
    dist.broadcast(received := torch.full((2,), torch.nan), src=3)
    found["received is finite"] = bool(received.isfinite().all())
    dist.barrier()
    return found


def unknown_collectives(rank, _):
    join(rank)
    tensor, messages = torch.ones(4), []
    for call in (lambda: dist.all_to_all_single(tensor.clone(), tensor), lambda: dist.send(tensor, 1)):
        try:
            messages.append(f"it passed: {call()}")
        except NotEmulated as error:
            messages.append(str(error))
    return messages


def slow_all_reduce(rank, _):
    join(rank)
    tensor, started = torch.ones(250_000), time.perf_counter()
    future = dist.all_reduce(tensor, async_op=True).get_future()
    done_at_once = future.done()
    future.wait()
    links = rank.emulating
    return done_at_once, time.perf_counter() - started, links.seconds("all_reduce", tensor.nbytes, links.world)


def tensors_kept(rank, _):
    """How many tensors of finished collectives are still alive."""
    device, storages = join(rank), []
    for finish in (None, lambda work: work.wait(), lambda work: work.get_future().wait()):
        tensor = torch.ones(1000, device=device)
        storages.append(weakref.ref(tensor.untyped_storage()))
        work = dist.all_reduce(tensor, async_op=bool(finish))
        if finish:
            finish(work)
        del tensor, work
    # The link's thread lets go of its last transfer when it takes the next.
    dist.all_reduce(torch.ones(1, device=device), async_op=True).wait()
    return sum(storage() is not None for storage in storages)
