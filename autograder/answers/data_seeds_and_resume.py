from autograder.answers import right, wrong

MINE = "range(dist.get_rank(), len(dataset), dist.get_world_size())"
SECOND_SEED = "torch.manual_seed(seed + 1 + dist.get_rank())"
MISSING = "state is missing"

ANSWERS = {
    "data-seeds-and-resume/score": [
        wrong("drop_last", "miscounts", {"False)": "False, drop_last=True)"}, starter=True),
        wrong("everything everywhere", "no sharding", {MINE: "range(len(dataset))"}),
        right(
            "blocks",
            {
                MINE: "torch.arange(len(dataset)).tensor_split(dist.get_world_size())"
                "[dist.get_rank()].tolist()"
            },
        ),
    ],
    "data-seeds-and-resume/stream": [
        wrong("ranks only", "workers repeat items", {"if info else": "if False else"}),
        wrong(
            "workers only",
            "ranks repeat items",
            {"dist.get_rank(), dist.get_world_size()": "0, 1"},
        ),
        right("by rank first", {"worker * self.ranks + self.rank": "self.rank * workers + worker"}),
    ],
    "data-seeds-and-resume/seeds": [
        wrong("one seed a rank", "different weights", {"(seed)": "(seed + dist.get_rank())"}),
        wrong("the GPU only", "same noise", {SECOND_SEED: SECOND_SEED.replace(".m", ".cuda.m")}),
        wrong("the rank only", "ignores the seed", {"seed + 1 + ": ""}),
        right(
            "drawn seeds",
            {SECOND_SEED: "torch.manual_seed(int(torch.randint(10**9, (64,))[dist.get_rank()]))"},
        ),
    ],
    "data-seeds-and-resume/resume": [
        wrong("rank 0's generator", MISSING, {'"][dist.get_rank()]': '"][0]'}),
        wrong("no momentum", MISSING, {'self.optimizer.load_state_dict(state["optimizer"])': ""}),
        wrong("from the first batch", MISSING, {"next(self.batches)": "pass"}),
        wrong("in place", "overwrites in place", {".partial": ""}),
        right(
            "a file for each rank",
            """
            class Resumable(Training):
                def save(self, path):
                    own = f"{path}.{dist.get_rank()}"
                    parts = self.model.state_dict(), self.optimizer.state_dict()
                    with open(own + "~", "wb") as file:
                        torch.save((*parts, self.steps_done, torch.cuda.get_rng_state()), file)
                    os.replace(own + "~", own)

                def load(self, path):
                    model, optimizer, self.steps_done, rng = torch.load(f"{path}.{dist.get_rank()}")
                    self.model.load_state_dict(model)
                    self.optimizer.load_state_dict(optimizer)
                    self.batches = itertools.islice(self.batches, self.steps_done, None)
                    torch.cuda.set_rng_state(rng)
            """,
        ),
    ],
}
