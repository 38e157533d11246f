"""Loads a small language model with device_map="auto", and generates. Usage: OUT"""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=2
)
LlamaForCausalLM(config).save_pretrained(Path(sys.argv[1], "model"))
model = AutoModelForCausalLM.from_pretrained(Path(sys.argv[1], "model"), device_map="auto")
prompt = torch.tensor([[5, 9, 3, 17]], device=model.device)
with torch.no_grad():
    values = {"logits": model(prompt).logits}
values["tokens"] = model.generate(prompt, max_new_tokens=5, do_sample=False)
gpus = len({weight.device for weight in model.parameters()})
result = {"values": values, "gpus": gpus, "device": model.device.type}
torch.save(result, Path(sys.argv[1], "result.pt"))
