from autograder.answers import right, wrong

WAITS = "a rank waits for ever"

ANSWERS = {
    "the-hang/culprit": [
        wrong(
            "the rank that is furthest behind",
            None,
            """
            def culprit(dumps):
                last = [dump[-1]["collective_seq_id"] for dump in dumps]
                return last.index(min(last)), min(last) + 1
            """,
        ),
        wrong("names only", None, {', e["input_sizes"])': ",)"}),
        right(
            "a majority vote",
            """
            def culprit(dumps):
                number = max(dump[0]["collective_seq_id"] for dump in dumps)
                while True:
                    calls = [str([e for e in d if e["collective_seq_id"] == number]) for d in dumps]
                    if len(set(calls)) > 1:
                        return [calls.index(min(calls, key=calls.count)), number]
                    number += 1
            """,
        ),
    ],
    "the-hang/stop": [
        wrong("all ask", "all ask", {"dist.get_rank() == 0 and ": ""}, starter=True),
        wrong(
            "tells only when it stops",
            WAITS,
            {"dist.broadcast(stop, src=0)": "if stop: dist.broadcast(stop, src=0)"},
        ),
        wrong("never stops", "wrong number of steps", {"break": "pass"}),
        right("a sum", {"dist.broadcast(stop, src=0)": "dist.all_reduce(stop := stop.int())"}),
    ],
    "the-hang/uneven": [
        wrong(
            "cut to the shortest",
            "drops batches",
            {
                "    for x, y in batches:": '    n = torch.tensor(len(batches), device="cuda")\n'
                "    dist.all_reduce(n, dist.ReduceOp.MIN)\n    for x, y in batches[: int(n)]:"
            },
            starter=True,
        ),
        wrong("by the ranks left", None, {"join()": "join(divide_by_initial_world_size=False)"}),
        right(
            "zero losses",
            """
            def train_all(model, batches):
                optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
                n = torch.tensor(len(batches), device="cuda")
                dist.all_reduce(n, dist.ReduceOp.MAX)
                for step in range(int(n)):
                    x, y = batches[min(step, len(batches) - 1)]
                    optimizer.zero_grad()
                    (F.mse_loss(model(x), y) * (step < len(batches))).backward()
                    optimizer.step()
            """,
        ),
    ],
    "the-hang/skip": [
        wrong("NaN only", "misses a bad batch", {"~loss.isfinite()": "loss.isnan()"}),
        wrong(
            "a step with zeros",
            "steps anyway",
            {
                "        return False": "        optimizer.zero_grad(set_to_none=False)\n"
                "        optimizer.step()\n        return False"
            },
        ),
        right(
            "adds the losses up",
            {
                "(~loss.isfinite()).int()": "loss.detach().clone()",
                "if bad_ranks": "if not bad_ranks.isfinite()",
            },
        ),
    ],
    "the-hang/ragged": [
        wrong("keeps the padding", "wrong rows", {"part[:count]": "part"}),
        wrong(
            "drops rows of zeros",
            "wrong rows",
            {"part[:count]": "part[part.view(len(part), -1).any(1)]"},
        ),
        right(
            "as objects",
            """
            def gather_rows(rows):
                parts = [None] * dist.get_world_size()
                dist.all_gather_object(parts, rows.cpu())
                return torch.cat(parts).to(rows.device)
            """,
        ),
    ],
}
