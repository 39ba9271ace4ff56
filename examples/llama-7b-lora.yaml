# LoRA on 4 cards of 44 GiB.
name: llama-7b-lora
model:
  preset: llama-7b
  lora: {rank: 8, targets: [q_proj, v_proj]}
training:
  seq_len: 512
  global_batch: 4
hardware:
  devices_per_node: 4
  memory_gib: 44
