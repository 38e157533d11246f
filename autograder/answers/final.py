from autograder.answers import right, wrong

LEFT = "a fault remains"
ROWS = "range(dist.get_world_size(), dist.get_world_size() + 5)"

ANSWERS = {
    "final/repair": [
        wrong("the same order", LEFT, {"sampler.set_epoch(epoch)": "pass"}),
        wrong("the old wrapper", LEFT, {"self.model = DistributedDataParallel(self.net)": "pass"}),
        wrong("this rank's words", LEFT, {"dist.all_reduce(words)": "words *= 2"}),
        right(
            "in one piece, validated everywhere",
            {"batch.chunk(2)": "[batch]", "data[dist.get_rank() :: dist.get_world_size()]": "data"},
        ),
    ],
    "final/regression-test": [
        wrong("even batches", "misses uneven batches", {ROWS: "[12] * 5"}),
        wrong("two steps", "misses later steps", {ROWS: "[12, 13]"}),
        wrong("always fails", "false alarm", "def test_step(step):\n    assert False"),
        right(
            "compares the gradients at each step",
            """
            def test_step(step):
                torch.manual_seed(1)
                model = nn.Linear(4, 6).cuda()
                optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
                for _ in range(4):
                    x, y = torch.randn(7, 4).cuda(), torch.randn(7, 6).cuda()
                    wanted = torch.autograd.grad(F.mse_loss(model(x), y), list(model.parameters()))
                    step(model, optimizer, x, y)
                    for p, gradient in zip(model.parameters(), wanted):
                        assert torch.allclose(p.grad, gradient, atol=1e-5)
            """,
        ),
    ],
}
