from autograder.answers import right, wrong

AVERAGE = "dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)"
EVERYTHING = "(*model.parameters(), *model.buffers())"

ANSWERS = {
    "write-ddp/broadcast": [
        wrong("parameters only", "misses some", {EVERYTHING: "model.parameters()"}),
        wrong("the state dict", "misses some", {EVERYTHING: "model.state_dict().values()"}),
        wrong("from the last rank", None, {"src=0": "src=dist.get_world_size() - 1"}),
        right(
            "as objects",
            """
            def copy_from_rank_0(model):
                own = [each.data for each in (*model.buffers(), *model.parameters())]
                dist.broadcast_object_list(box := [each.cpu() for each in own])
                for target, value in zip(own, box):
                    target.copy_(value)
            """,
        ),
    ],
    "write-ddp/hooks": [
        wrong("the sum", "sums", {AVERAGE: "dist.all_reduce(parameter.grad)"}),
        wrong("a copy", "not averaged", {"parameter.grad,": "parameter.grad.clone(),"}),
        wrong(
            "DDP itself",
            "uses DDP",
            """
            def average_gradients(model):
                nn.parallel.DistributedDataParallel(model)
            """,
        ),
        right(
            "hooks on the incoming gradient",
            """
            def average_gradients(model):
                def mean(gradient):
                    gradient = gradient.contiguous() / dist.get_world_size()
                    dist.all_reduce(gradient)
                    return gradient

                for p in filter(lambda p: p.requires_grad, model.parameters()):
                    p.register_hook(mean)
            """,
        ),
    ],
    "write-ddp/buckets": [
        wrong("one bucket", "bucket too large", {"> limit": "> 10**9"}),
        wrong("never full", "too many calls", {"> limit": ">= limit"}),
        wrong("rebinds", "not copied back", {"gradient.copy_(": "gradient = ("}),
        right("sum and divide", {", dist.ReduceOp.AVG)": "); flat /= dist.get_world_size()"}),
    ],
    "write-ddp/ring": [
        wrong("half way", None, {"2 * (ranks - 1)": "ranks - 1"}),
        wrong("on a copy", "not in place", {"tensor.tensor_split": "tensor.clone().tensor_split"}),
        wrong(
            "torch's own",
            "calls a collective",
            """
            def ring_all_reduce(tensor):
                dist.all_reduce(tensor)
            """,
        ),
        right(
            "padded to equal chunks",
            """
            def ring_all_reduce(tensor):
                r, n = dist.get_rank(), dist.get_world_size()
                rows = F.pad(tensor, (0, -len(tensor) % n)).view(n, -1)
                got = torch.empty_like(rows[0])
                for s in range(n - 1):
                    pass_on(rows[(r - s) % n], got)
                    rows[(r - s - 1) % n] += got
                for s in range(n - 1):
                    pass_on(rows[(r + 1 - s) % n], got)
                    rows[(r - s) % n] = got
                tensor.copy_(rows.flatten()[: len(tensor)])
            """,
        ),
    ],
}
