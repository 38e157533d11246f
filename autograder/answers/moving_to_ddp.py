from autograder.answers import right, wrong

CHUNK = "x.chunk(ranks)[rank], y.chunk(ranks)[rank]"
REDUCE = "dist.all_reduce(counts)"

ANSWERS = {
    "moving-to-ddp/port": [
        wrong("the whole batch", "no sharding", {CHUNK: "x, y"}),
        wrong("past the wrapper", "ranks drift apart", {"wrapped(x": "model(x"}),
        wrong(
            "divided again",
            None,
            {"F.mse_loss(": "(F.mse_loss(", ".backward()": " / ranks).backward()"},
        ),
        right(
            "all_reduce by hand",
            {
                "DistributedDataParallel(model.cuda(), device_ids=[gpu])": "model.to(gpu)",
                CHUNK: "x[rank::ranks], y[rank::ranks]",
                "        optimizer.step()": "        for p in model.parameters():\n"
                "            dist.all_reduce(p.grad)\n            p.grad /= ranks\n"
                "        optimizer.step()",
            },
        ),
    ],
    "moving-to-ddp/sampler": [
        wrong("no set_epoch", "no set_epoch", {"sampler.set_epoch(epoch)": "pass"}),
        wrong("drop_last", None, {"sampler=sampler": "sampler=sampler, drop_last=True"}),
        wrong(
            "a seed for each rank",
            "ranks shuffle differently",
            {"Sampler(dataset)": "Sampler(dataset, seed=dist.get_rank())"},
        ),
        right(
            "a seeded permutation",
            """
            def epochs_of(dataset, batch_size, epochs):
                for epoch in range(epochs):
                    order = torch.randperm(len(dataset), generator=torch.manual_seed(epoch))
                    mine = order[dist.get_rank() :: dist.get_world_size()].tolist()
                    yield DataLoader([dataset[i] for i in mine], batch_size)
            """,
        ),
    ],
    "moving-to-ddp/metrics": [
        wrong("averaged", "mean of accuracies", {REDUCE: f"counts = counts / counts[1]; {REDUCE}"}),
        wrong(
            "rank 0 only",
            None,
            {
                REDUCE: "total = counts.clone(); dist.reduce(total, 0); counts = total * "
                "(dist.get_rank() == 0)"
            },
        ),
        right(
            "gathered objects",
            {
                REDUCE: "everyone = [None] * dist.get_world_size(); "
                "dist.all_gather_object(everyone, counts.tolist()); "
                "counts = torch.tensor(everyone).sum(0)"
            },
        ),
    ],
    "moving-to-ddp/survivors": [
        wrong("DDP cures all", "mispredicts unmoved attributes", {"True": "False"}),
    ],
    "moving-to-ddp/torchrun": [
        wrong("GPU by rank", "mispredicts the GPU it should use", {'use": 2': 'use": 6'}),
    ],
}
