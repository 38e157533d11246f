"""Small BERT and GPT-2 models train under DataParallel as they do on one device."""

import copy

import pytest
import torch
import transformers
from torch import nn


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.BertConfig(vocab_size=50, intermediate_size=32, **sizes, **dropout)
    return transformers.BertForMaskedLM(config)


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    config = transformers.GPT2Config(n_embd=16, n_layer=2, n_head=2, **tokens, **dropout)
    return transformers.GPT2LMHeadModel(config)


def train(model, tokens, mask):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for _ in range(5):
        optimizer.zero_grad()
        loss = model(input_ids=tokens, attention_mask=mask, labels=tokens).loss.mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.filterwarnings("ignore:Was asked to gather")
@pytest.mark.parametrize("gpus", [2, 4], indirect=True)
@pytest.mark.parametrize("build", [bert, gpt2])
def test_training_matches_one_device(build, gpus):
    torch.manual_seed(0)
    single, tokens = build(), torch.randint(1, 50, (8, 6))
    mask = torch.ones_like(tokens)
    mask[::3, -2:] = 0
    parallel, devices = nn.DataParallel(copy.deepcopy(single).cuda()), set()
    parallel.module.get_input_embeddings().register_forward_hook(
        lambda layer, args, output: devices.add(output.get_device())
    )
    losses = train(parallel, tokens.cuda(), mask.cuda())
    assert losses == pytest.approx(train(single, tokens, mask), rel=1e-4)
    assert losses[-1] < losses[0] and devices == set(range(gpus))
    torch.testing.assert_close(
        parallel.module.state_dict(), single.state_dict(), atol=1e-4, rtol=1e-4, check_device=False
    )
