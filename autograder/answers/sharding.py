from autograder.answers import right, wrong

WHOLE = "value.full_tensor().cpu()"

ANSWERS = {
    "sharding/order": [
        wrong("only the outermost", "one unit", {"fully_shard(layer)": "pass"}),
        wrong(
            "the optimizer first",
            "the step changes nothing",
            {"    fully_shard(model)": "    [fully_shard(each) for each in (*model, model)]"},
            starter=True,
        ),
        right(
            "each Linear",
            {"in model:": "in [m for m in model.modules() if isinstance(m, nn.Linear)]:"},
        ),
    ],
    "sharding/norm": [
        wrong(
            "norms added",
            "adds the norms",
            {"all_reduce(squares)": "all_reduce(squares.sqrt_())", "squares.sqrt().": "squares."},
        ),
        wrong("always scales", "scales up", {"(norm + 1e-6), 1)": "norm, 1e9)"}),
        right(
            "a norm of norms",
            """
            def clip_shards_(shards, max_norm):
                own = torch.cat([shard.flatten() for shard in shards]).norm()[None]
                norms = [torch.empty_like(own) for _ in range(dist.get_world_size())]
                dist.all_gather(norms, own)
                if (norm := torch.cat(norms).norm()) > max_norm:
                    for shard in shards:
                        shard *= max_norm / norm
                return norm
            """,
        ),
    ],
    "sharding/checkpoint": [
        wrong(
            "gathers on rank 0",
            "a rank waits for ever",
            {"    state = {": "    if dist.get_rank() == 0: state = {"},
        ),
        wrong("local slices", "saves shards", {WHOLE: "value.to_local().cpu()"}),
        wrong("left on the GPU", "saved from a GPU", {".cpu()": ""}),
        wrong("all write", "not one writer", {"dist.get_rank() == 0": "True"}),
        right(
            "torch's own",
            """
            from torch.distributed.checkpoint import state_dict as sd

            def save_whole(model, path):
                options = sd.StateDictOptions(full_state_dict=True, cpu_offload=True)
                if state := sd.get_model_state_dict(model, options=options):
                    torch.save(state, path)
            """,
        ),
    ],
    "sharding/tied": [
        wrong(
            "a copy for the head",
            "splits the tie",
            {
                "    for layer": "    model.head.weight = nn.Parameter(model.embed.weight + 0)\n"
                "    for layer"
            },
            starter=True,
        ),
        wrong("only the outermost", "one unit", {"fully_shard(block)": "pass"}),
        right("each Linear", {"fully_shard(block)": "fully_shard(block[0])"}),
    ],
    "sharding/tensor-parallel": [
        wrong("only forward", "partial gradient of x", {"SumInBackward.apply(x)": "x"}),
        wrong(
            "both ways",
            "adds equal gradients",
            {"return gradients[0]": "return summed(gradients[0])"},
        ),
        right(
            "a hook and a detached difference",
            """
            def split_mlp(x, up, down):
                def total(tensor):
                    dist.all_reduce(tensor := tensor.detach().clone())
                    return tensor

                (x := x.clone()).register_hook(total)
                part = F.gelu(x @ up.T) @ down.T
                return part + (total(part) - part.detach())
            """,
        ),
    ],
}
