"""Trains a language model with the Trainer, and evaluates it. Usage: OUT [fsdp] [resume]"""

import os
import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

out, options = Path(sys.argv[1]), sys.argv[2:]
torch.manual_seed(0)
tokens = torch.randint(1, 50, (53, 6))
samples = [{"input_ids": row, "labels": row} for row in tokens]
config = LlamaConfig(
    vocab_size=50, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
)
size = 8 // int(os.environ.get("WORLD_SIZE", 1))
trainer = Trainer(
    LlamaForCausalLM(config),
    TrainingArguments(
        out,
        per_device_train_batch_size=size,
        per_device_eval_batch_size=size,
        num_train_epochs=2,
        learning_rate=0.01,
        save_steps=3,
        report_to=[],
        **({"fsdp": "full_shard auto_wrap"} if "fsdp" in options else {}),
    ),
    train_dataset=samples[:32],
    eval_dataset=samples[32:],
    compute_metrics=lambda found: {"samples": len(found.predictions)},
)
trainer.train(resume_from_checkpoint=str(out / "checkpoint-3") if "resume" in options else None)
metrics, logits = trainer.evaluate(), trainer.predict(samples[32:]).predictions
if trainer.is_world_process_zero():
    values = {
        "logits": torch.tensor(logits),
        "samples": metrics["eval_samples"],
    }
    result = {"values": values, "gpus": trainer.args.world_size, "device": trainer.args.device.type}
    torch.save(result, out / "result.pt")
