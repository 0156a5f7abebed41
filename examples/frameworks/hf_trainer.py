"""A tiny GPT-2 under Hugging Face's Trainer. Nothing is downloaded, and nothing is specific to glaunch.

glaunch --nproc-per-node 2 examples/frameworks/hf_trainer.py
"""

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed


def main() -> None:
    arguments = TrainingArguments(
        output_dir="hf-output",
        max_steps=12,
        per_device_train_batch_size=4,
        learning_rate=0.01,
        save_steps=6,
        logging_steps=4,
        use_cpu=not torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    set_seed(0)
    config = GPT2Config(
        vocab_size=32, n_positions=16, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model = GPT2LMHeadModel(config)
    counting = (torch.randint(32, (96, 1)) + torch.arange(16)) % 32
    trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in counting])
    loss = trainer.train().training_loss
    weights = sum(parameter.abs().sum().item() for parameter in model.parameters())
    print(f"rank {arguments.process_index} of {arguments.world_size}: loss {loss:.6f}, weights {weights:.6f}")
    trainer.accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
    torch.distributed.destroy_process_group()
