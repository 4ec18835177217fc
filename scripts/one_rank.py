"""Times one rank's share of a sharded image decode beside the whole decode, on one GPU, and counts its traffic.

No other rank exists. Each collective is a copy of this rank's own values, so no exchange between GPUs is timed.
"""

import argparse
import copy
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_module
from torch.testing._internal.distributed.fake_pg import FakeStore

import tilewright as tw
from tilewright.cli.bench import networks, timing


def keep_collectives_local(rank, ranks):
    """Gives the counter of the bytes that would have come from other ranks."""
    received, library = Counter(), torch.library.Library("_c10d_functional", "IMPL")

    def exchange(rows, counts, *_):
        received["halos"] += (sum(counts) - counts[rank]) * rows[0].nbytes
        return rows[torch.arange(sum(counts), device=rows.device) % len(rows)]

    def gather(part, *_):
        received["keys and values"] += (ranks - 1) * part.nbytes
        return torch.cat([part] * ranks).contiguous()

    def reduce(slots, *_):
        received["statistics"] += slots.nbytes
        return slots.clone()

    for name, function in (("all_to_all_single", exchange), ("all_gather_into_tensor", gather), ("all_reduce", reduce)):
        library.impl(name, function, "CUDA")
    library.impl("all_reduce_", lambda slots, *_: slots.copy_(reduce(slots)), "CUDA")
    return received, library


@torch.no_grad()
def get_ready(size, ranks):
    """Compiles both, and gives the function that measures."""
    dist.init_process_group("fake", rank=(rank := ranks // 2), world_size=ranks, store=FakeStore())
    mesh, (received, library) = init_device_mesh("cuda", (ranks,)), keep_collectives_local(rank, ranks)
    with torch.device("cuda"):
        decoder = networks.with_real_norms(networks.MODELS["sd_vae_decoder"].build()).half()
        latent = torch.randn(1, 4, size // 8, size // 8).half()
    whole, part = (
        torch.compile(each, backend="tilewright", dynamic=False)
        for each in (decoder, distribute_module(copy.deepcopy(decoder), mesh))
    )
    shard = DTensor.from_local(latent.chunk(ranks, 2)[rank].contiguous(), mesh, [Shard(2)])

    def share():
        with tw.sharded():
            return part(shard)

    runs = {"whole": lambda: whole(latent), f"one of {ranks} ranks": share}
    for run in runs.values():
        run()

    @torch.no_grad()
    def measure(kept=library):
        for name, run in runs.items():
            received.clear()
            torch.cuda.reset_peak_memory_stats()
            run()
            traffic = "".join(f", {count / 1e6:.2f} MB of {kind}" for kind, count in received.items())
            time_ms = min(timing.eager_timer(run, [[]], 2)() for _ in range(2)) / 1e3
            print(f"{name}: {time_ms:.0f} ms, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB at most{traffic}")

    return measure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--ranks", type=int, default=4)
    arguments = parser.parse_args()
    get_ready(arguments.size, arguments.ranks)()
