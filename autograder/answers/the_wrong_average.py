from autograder.answers import right, wrong

CLIP = "whole_norm = nn.utils.clip_grad_norm_(model.parameters(), max_norm)"
GATHER = "GatherWithGradient.apply(b)"

ANSWERS = {
    "the-wrong-average/tokens": [
        wrong(
            "this rank's count",
            "counts one rank",
            {"dist.all_reduce(tokens)": "tokens *= dist.get_world_size()"},
        ),
        wrong("forgets DDP's division", "averaged twice", {" * dist.get_world_size()": ""}),
        right(
            "divides afterwards",
            """
            def accumulate(model, micro_batches):
                count = torch.zeros((), device="cuda")
                for x, target in micro_batches:
                    F.cross_entropy(model(x).transpose(1, 2), target, reduction="sum").backward()
                    count += (target >= 0).sum()
                dist.all_reduce(count, dist.ReduceOp.AVG)
                for p in model.parameters():
                    p.grad /= count
            """,
        ),
    ],
    "the-wrong-average/no-sync": [
        wrong(
            "only backward is inside",
            "still averages",
            {
                "        with contextlib": "        out = model(x)\n        with contextlib",
                "F.mse_loss(model(x), y)": "F.mse_loss(out, y)",
            },
        ),
        wrong(
            "one backward",
            "no accumulation",
            """
            def accumulate_quietly(model, micro_batches):
                x, y = map(torch.cat, zip(*micro_batches))
                F.mse_loss(model(x), y).backward()
            """,
        ),
        wrong("all inside", "never averaged", {"number == len(micro_batches)": "False"}),
        right(
            "the last one apart",
            """
            def accumulate_quietly(model, micro_batches):
                def backward(x, y):
                    F.mse_loss(model(x), y).div(len(micro_batches)).backward()

                with model.no_sync():
                    for batch in micro_batches[:-1]:
                        backward(*batch)
                backward(*micro_batches[-1])
            """,
        ),
    ],
    "the-wrong-average/clip": [
        wrong(
            "after the step",
            "clips a part",
            {f"{CLIP}\n    optimizer.step()": f"optimizer.step()\n    {CLIP}"},
        ),
        wrong("each layer", "clips a part", {"model.parameters()": "model.module[0].parameters()"}),
        right(
            "by hand",
            {
                CLIP: "grads = [p.grad for p in model.parameters()]\n"
                "    whole_norm = torch.cat([g.flatten() for g in grads]).norm()\n"
                "    torch._foreach_mul_(grads, min(1.0, max_norm / whole_norm.item()))"
            },
        ),
    ],
    "the-wrong-average/contrastive": [
        wrong("a plain gather", "gather cuts the gradient", {GATHER: f"{GATHER}.detach()"}),
        wrong("only its own gradient", "wrong gradient", {"dist.all_reduce(total)": "pass"}),
        right(
            "the whole loss on every rank",
            """
            def pair_loss(a, b):
                def everyone(rows):
                    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
                    dist.all_gather(parts, rows.detach())
                    parts[dist.get_rank()] = rows
                    return torch.cat(parts)

                scores = everyone(a) @ everyone(b).T
                partners = torch.arange(len(scores), device=a.device)
                return F.cross_entropy(scores, partners) * dist.get_world_size()
            """,
        ),
    ],
}
