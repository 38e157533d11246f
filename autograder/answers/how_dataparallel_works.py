from autograder.answers import right, wrong

ANSWERS = {
    "how-dataparallel-works/shards": [
        wrong("dealt like cards", "mispredicts 5 rows on 4 GPUs", {"[2, 2, 1]": "[2, 1, 1, 1]"}),
        right("tuples", {"[": "(", "]": ")"}),
    ],
    "how-dataparallel-works/replicas": [
        wrong("all copied", "mispredicts weight on replica 0", {'"shared"': '"copied"'}),
        right("capitals", {'"shared"': '"Shared"'}),
    ],
    "how-dataparallel-works/by-hand": [
        wrong("a replica on every GPU", "more replicas than shards", {"[: len(shards)]": ""}),
        wrong("GPU 0", "gathers on GPU 0", {"device_ids[0]": "0"}),
        wrong("detached", None, {"(module, busy)": "(module, busy, detach=True)"}),
        wrong(
            "a loop",
            "a loop",
            {
                "parallel_apply(replicas, shards, devices=busy)": "[r(s) for r, s in "
                "zip(replicas, shards)]"
            },
        ),
        wrong("one GPU", None, "my_data_parallel = lambda module, x, ids: module(x)"),
        wrong(
            "the class",
            "calls the wrapper",
            "my_data_parallel = lambda m, x, ids: nn.DataParallel(m, ids)(x)",
        ),
        wrong("the function", "calls the wrapper", "my_data_parallel = nn.parallel.data_parallel"),
        right(
            "tuples of arguments",
            """
            def my_data_parallel(module, x, device_ids):
                inputs = scatter((x,), device_ids)
                replicas = replicate(module, device_ids)[: len(inputs)]
                return gather(parallel_apply(replicas, inputs), x.device)
            """,
        ),
    ],
}
