from autograder.answers import right, wrong

DIFFERS = "(first != parameter).any().int()"
WRAP_AGAIN = "            wrapped = DistributedDataParallel(model)"
BY_HAND = """
        for p in model.parameters():
            if p.requires_grad:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                dist.all_reduce(p.grad, dist.ReduceOp.AVG)
        optimizer.step()"""

ANSWERS = {
    "silent-drift/in-sync": [
        wrong("sums", "misses a drift", {DIFFERS: "(first.sum() != parameter.sum()).int()"}),
        wrong("each for itself", "not on every rank", {"dist.all_reduce(differs)": "pass"}),
        wrong("no copy", "changes the model", {".detach().clone()": ".detach()"}),
        wrong("buffers too", "false alarm", {"named_parameters()": "state_dict().items()"}),
        right(
            "the largest and the smallest",
            """
            def assert_in_sync(model):
                low = torch.cat([p.detach().flatten() for p in model.parameters()])
                high = low.clone()
                dist.all_reduce(low, dist.ReduceOp.MIN)
                dist.all_reduce(high, dist.ReduceOp.MAX)
                assert torch.equal(low, high)
            """,
        ),
    ],
    "silent-drift/thaw": [
        wrong(
            "find_unused_parameters",
            "thawed behind DDP's back",
            {"Parallel(model)": "Parallel(model, find_unused_parameters=True)"},
            starter=True,
        ),
        wrong(
            "a new optimizer too",
            "trains differently",
            {WRAP_AGAIN: f"            optimizer.state.clear()\n{WRAP_AGAIN}"},
        ),
        right(
            "drops the gradients",
            {
                "    model.backbone.requires_grad_(False)\n": "",
                "        optimizer.step()": "        if step < frozen_steps:\n"
                "            model.backbone.zero_grad()\n        optimizer.step()",
            },
            starter=True,
        ),
    ],
    "silent-drift/branches": [
        wrong("past the wrapper", "ranks drift apart", {"wrapped(x": "model(x"}),
        wrong("one head", None, {"(x, task)": "(x, 0)"}),
        right(
            "by hand",
            {"wrapped(x": "model(x", "\n        optimizer.step()": BY_HAND},
            starter=True,
        ),
    ],
    "silent-drift/scheduler": [
        wrong(
            "averaged means",
            "mean of means",
            {"losses.sum(), losses.new_tensor(len(losses))": "losses.mean(), losses.new_ones(())"},
        ),
        wrong(
            "on rank 0",
            "not on every rank",
            {"    scheduler.step": "    if dist.get_rank() == 0: scheduler.step"},
        ),
        right(
            "gathers the losses",
            """
            def end_of_epoch(scheduler, losses):
                parts = [None] * dist.get_world_size()
                dist.all_gather_object(parts, losses.tolist())
                scheduler.step(torch.tensor(sum(parts, [])).mean())
            """,
        ),
    ],
    "silent-drift/maml": [
        wrong("the sum", "sums", {", op=dist.ReduceOp.AVG": ""}),
        wrong("first order", "first order", {", create_graph=True": ""}),
        right(
            "divides first",
            {
                "dist.all_reduce(parameter.grad, op=dist.ReduceOp.AVG)": "dist.all_reduce("
                "parameter.grad.div_(dist.get_world_size()))"
            },
        ),
    ],
}
