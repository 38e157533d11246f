"""Compares `diagnose` with actual DataParallel calls of library models: `make test-models`.

The models have random weights and small sizes, so nothing is downloaded. Arguments name models.
"""

import sys
import warnings
from functools import partial

import diffusers
import timm
import torch
import torchvision
import transformers

import dp_lessons
from tools.actual_call import differences

ROWS = 8
_ANY = {"raises", "structure", "shapes", "values", "gradients", "state"}
# What an actual call must show for a finding to be right. Other kinds may show as anything.
SYMPTOMS = {
    "unexplained": set(),
    "fails-on-one-device": set(),
    "unused-parameter": {"zero gradients", "raises"},
    "lost-write": {"state", "raises"},
    "scalar-output": {"shapes", "raises"},
    "repeated-output": {"shapes", "raises"},
    "ungatherable-output": {"raises", "structure", "shapes"},
}


def images(size=32):
    return torch.rand(ROWS, 3, size, size)


def tokens():
    return torch.randint(3, 90, (ROWS, 7))


def vision(name, size=32, **options):
    return torchvision.models.get_model(name, **options), (images(size),), {}


def detector():
    sizes = {"min_size": 64, "max_size": 64, "weights_backbone": None, "num_classes": 3}
    model = torchvision.models.get_model("fasterrcnn_mobilenet_v3_large_320_fpn", **sizes)
    target = {"boxes": torch.tensor([[2.0, 2, 40, 40]]), "labels": torch.tensor([1])}
    return model, (list(images(64)), [dict(target) for _ in range(ROWS)]), {}


def from_timm(name, size=32, **options):
    return timm.create_model(name, num_classes=5, **options), (images(size),), {}


def from_transformers(name, inputs, **sizes):
    kind = getattr(transformers, name)
    return kind(kind.config_class(**sizes)), (), inputs()


def from_diffusers(name, inputs, **sizes):
    return getattr(diffusers, name)(**sizes), (), inputs()


def text():
    return {"input_ids": tokens(), "attention_mask": torch.ones(ROWS, 7, dtype=torch.long)}


def labelled():
    return text() | {"labels": tokens()}


def noisy():
    return {"sample": images(8), "timestep": torch.arange(ROWS)}


SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
}
WORDS = SMALL | {"vocab_size": 99}
SEQ2SEQ = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
UNET = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
PLAIN_BLOCKS = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
hf = partial(partial, from_transformers)
MODELS = {
    "resnet18": partial(vision, "resnet18"),
    "mobilenet_v3": partial(vision, "mobilenet_v3_small"),
    "efficientnet": partial(vision, "efficientnet_b0"),
    "googlenet": partial(vision, "googlenet", 64, init_weights=False),
    "squeezenet": partial(vision, "squeezenet1_1"),
    "shufflenet": partial(vision, "shufflenet_v2_x0_5"),
    "swin": partial(vision, "swin_t"),
    "lraspp": partial(vision, "lraspp_mobilenet_v3_large", weights_backbone=None),
    "faster_rcnn": detector,
    "timm vit": partial(
        from_timm, "vit_tiny_patch16_224", img_size=32, depth=2, drop_path_rate=0.1
    ),
    "timm convnext": partial(from_timm, "convnext_atto"),
    "timm nf_resnet": partial(from_timm, "nf_resnet26"),
    "timm levit": partial(from_timm, "levit_128s", 64, img_size=64),
    "timm mixer": partial(from_timm, "mixer_s32_224", 64, img_size=64),
    "timm xcit": partial(from_timm, "xcit_nano_12_p16_224", depth=2),
    "timm eva": partial(from_timm, "eva02_tiny_patch14_224", 28, img_size=28, depth=2),
    "bert": hf("BertModel", text, **WORDS),
    "bert with a loss": hf("BertForMaskedLM", labelled, **WORDS),
    "gpt2": hf("GPT2LMHeadModel", text, n_embd=32, n_layer=2, n_head=2, vocab_size=99),
    "llama": hf("LlamaForCausalLM", labelled, **WORDS),
    "mixtral": hf("MixtralModel", text, **WORDS, num_key_value_heads=2, num_local_experts=4),
    "t5": hf(
        "T5ForConditionalGeneration",
        labelled,
        vocab_size=99,
        d_model=32,
        d_ff=32,
        num_layers=1,
        decoder_start_token_id=0,
    ),
    "bart": hf("BartModel", text, **SEQ2SEQ),
    "vit": hf("ViTModel", lambda: {"pixel_values": images()}, **SMALL, image_size=32),
    "clip": hf(
        "CLIPModel",
        lambda: text() | {"pixel_values": images()},
        text_config=WORDS,
        vision_config=SMALL | {"image_size": 32, "patch_size": 16},
    ),
    "wav2vec2": hf(
        "Wav2Vec2Model",
        lambda: {"input_values": torch.randn(ROWS, 8000)},
        **SMALL,
        conv_dim=(8,) * 7,
        layerdrop=0.0,
    ),
    "unet": partial(from_diffusers, "UNet2DModel", noisy, **UNET, **PLAIN_BLOCKS),
    "unet, as a tuple": partial(
        from_diffusers,
        "UNet2DModel",
        lambda: noisy() | {"return_dict": False},
        **UNET,
        **PLAIN_BLOCKS,
    ),
    "vae": partial(
        from_diffusers,
        "AutoencoderKL",
        lambda: {"sample": images(8)},
        block_out_channels=(8,),
        norm_num_groups=4,
    ),
    "vq": partial(
        from_diffusers,
        "VQModel",
        lambda: {"sample": images(8), "return_dict": False},
        block_out_channels=(8,),
        norm_num_groups=4,
    ),
}


def judge(name: str, training: bool) -> tuple[bool, bool]:
    """Print one report's line. Returns whether it is a miss, and whether a finding is wrong."""

    def build():
        module, args, kwargs = MODELS[name]()
        return module.train(training), args, kwargs

    actual = differences(build)
    torch.manual_seed(0)
    diagnosis = dp_lessons.diagnose(*build())
    faults = {found.kind for found in diagnosis.findings if found.severity != "note"}
    notes = {found.kind for found in diagnosis.findings} - faults
    left = actual - ({"zero gradients"} if not training or "unused-parameter" in notes else set())
    if notes & {"batch-statistics", "random-output"}:
        left -= {"values", "gradients", "state"}
    if notes & {"lost-write", "first-shard-state"}:
        left -= {"state"}
    missed = bool(left) and diagnosis.ok
    wrong = [kind for kind in faults if SYMPTOMS.get(kind, _ANY).isdisjoint(actual)]
    verdict = "MISS" if missed else f"WRONG {wrong}" if wrong else "right"
    mode = "train" if training else "eval"
    print(
        f"{name:17}{mode:6}{verdict:6} actual {sorted(actual)} "
        f"found {sorted(faults)} notes {sorted(notes)}",
        flush=True,
    )
    if missed or wrong or sys.argv[1:]:
        print(diagnosis)
    return missed, bool(wrong)


def main() -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = [
        judge(name, training) for name in sys.argv[1:] or MODELS for training in (True, False)
    ]
    missed, wrong = map(sum, zip(*results, strict=True))
    print(
        f"{len(results)} reports: {missed} misses, {wrong} with a wrong finding (at most 2 in 50)"
    )
    return int(missed > 0 or wrong * 25 > len(results))


if __name__ == "__main__":
    sys.exit(main())
