"""A Trainer script on rows of many lengths, whose prompts have no labels."""

from tests.support.own_code import own_job

SCRIPT = """
import os, sys, torch
if "--fsdp" in sys.argv and "--use_cpu" in sys.argv:
    import tests.support.fsdp_on_cpu
from transformers import AutoConfig, AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments, set_seed

def pad(rows, name, value):
    return torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, value, padding_side="{side}")

def collate(rows):
    ids = pad(rows, "input_ids", 0)
    return dict(input_ids=ids, attention_mask=(ids > 0).long(), labels=pad(rows, "labels", -100))

set_seed(0)
rows = []
for number in range({rows}):
    ids = torch.randint(1, 100, (4 + number * 7 % 29,))
    rows.append(dict(input_ids=ids, labels=ids.masked_fill(torch.arange(len(ids)) < number % 4, -100)))
sizes = dict(vocab_size=100, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = AutoModelForCausalLM.from_config(AutoConfig.for_model(num_key_value_heads=2, **sizes | {model}))
{arguments}
if arguments.deepspeed and arguments.use_cpu:
    import deepspeed
    deepspeed.init_distributed("gloo")
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:8], data_collator=collate)
trainer.train(arguments.resume_from_checkpoint)
trainer.save_model()
"""
PARSED = "(arguments,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()"
LLAMA = {"model_type": "llama"}
SLIDING = {"model_type": "gemma3_text", "head_dim": 8, "sliding_window": 5}
SLIDING |= {"layer_types": ["sliding_attention", "full_attention"]}
ADAPT = """import peft
lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_alpha=16, init_lora_weights=False)
model = peft.get_peft_model(model, lora)
"""


def ragged_script(model=LLAMA, side="right", arguments=PARSED, rows=512, lora=False):
    return SCRIPT.format(model=model, side=side, arguments=ADAPT * lora + arguments, rows=rows)


def ragged_job(folder, hardware=None, search=None, batch=8, **script):
    (folder / "ragged.py").write_text(ragged_script(**script))
    return own_job(folder, {"global_batch": batch}, hardware, search, command=["ragged.py", "--use_cpu", "true"])
