from autograder.answers import right, wrong

STRIP = 'key.removeprefix("module.")'
EMBED = 'return nn.DataParallel(CallsMethod(wrapped.module, "embed"), wrapped.device_ids)(x)'
PICK = "[languages[i] for i in rows.tolist()]"

ANSWERS = {
    "wrapper-and-batch-axis/checkpoints": [
        wrong("replace", "mangles names", {STRIP: 'key.replace("module.", "")'}),
        wrong(
            "by position",
            "not strict",
            {
                f"{{{STRIP}: value for key, value in checkpoint.items()}}": (
                    "dict(zip(bare.state_dict(), checkpoint.values()))"
                )
            },
        ),
        wrong("lstrip", "mangles names", {STRIP: 'key.lstrip("module.")'}),
        wrong(
            "strict=False",
            "loads nothing",
            {"state_dict(checkpoint)": "state_dict(checkpoint, strict=False)"},
            starter=True,
        ),
        wrong(
            "stripped and lenient",
            "not strict",
            {"state_dict(checkpoint)": "state_dict(checkpoint, False)"},
        ),
        right(
            "adds the prefix instead",
            """
            def load_weights(model, checkpoint):
                wrapped = model if hasattr(model, "module") else nn.DataParallel(model)
                prefix = "" if next(iter(checkpoint)).startswith("module.") else "module."
                wrapped.load_state_dict({prefix + k: v for k, v in checkpoint.items()})
            """,
        ),
    ],
    "wrapper-and-batch-axis/custom-method": [
        wrong(".module", "avoids DataParallel", {EMBED: "return wrapped.module.embed(x)"}),
        wrong(
            "forward replaced",
            "bound to the original",
            {EMBED: "wrapped.module.forward = wrapped.module.embed; return wrapped(x)"},
        ),
        wrong(
            "head removed",
            "changes the model",
            {EMBED: "wrapped.module.head = nn.Identity(); return wrapped(x)"},
        ),
        right(
            "the layers, wrapped anew",
            {EMBED: "return nn.DataParallel(wrapped.module.encoder)(x).tanh()"},
        ),
        right(
            "the four steps",
            """
            def embed_all(wrapped, x):
                shards = nn.parallel.scatter(x, wrapped.device_ids)
                replicas = nn.parallel.replicate(wrapped.module, wrapped.device_ids[: len(shards)])
                outputs = nn.parallel.parallel_apply([r.embed for r in replicas], shards)
                return nn.parallel.gather(outputs, 0)
            """,
        ),
    ],
    "wrapper-and-batch-axis/first-device": [
        wrong("x by way of GPU 0", "visits GPU 0", {"device_ids)(x)": "device_ids)(x.cuda())"}),
        wrong("the lowest GPU", "model on the wrong GPU", {"device_ids[0]": "min(device_ids)"}),
        wrong("all GPUs", "other GPUs", {"model.cuda(device_ids[0]), device_ids": "model.cuda()"}),
        right(
            "the current device",
            """
            def run_on(model, x, device_ids):
                with torch.cuda.device(device_ids[0]):
                    return nn.DataParallel(model, device_ids=device_ids).cuda()(x.cuda())
            """,
        ),
    ],
    "wrapper-and-batch-axis/time-first": [
        wrong("only dim=1", "one axis for all", {"volume[None]": "volume"}),
        wrong(
            "only x transposed",
            "cuts the wrong axis",
            {", dim=1)(x,": ")(x.transpose(0, 1),", "[None]": ""},
        ),
        right(
            "rows first outside",
            """
            class RowsFirst(nn.Sequential):
                def forward(self, x, state, volume):
                    results = self[0](x.transpose(0, 1), state.transpose(0, 1).contiguous(), volume)
                    return [t.transpose(0, 1) for t in results]

            def speak(model, x, state, volume):
                wrapped = nn.DataParallel(RowsFirst(model))
                results = wrapped(x.transpose(0, 1), state.transpose(0, 1), volume)
                return [t.transpose(0, 1) for t in results]
            """,
        ),
    ],
    "wrapper-and-batch-axis/lists": [
        wrong("offset by shard size", None, {PICK: "languages[x.device.index * len(x) :]"}),
        wrong(
            "a tuple", "list not split", {"(x, languages)": "(x, tuple(languages))"}, starter=True
        ),
        right(
            "languages as numbers",
            {
                "torch.arange(len(x)), languages": "torch.tensor([list(model.heads).index(n) "
                "for n in languages]), list(model.heads)"
            },
        ),
    ],
}
