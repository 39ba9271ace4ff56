# The main benchmark: a GPT-2 shape with 24 layers and width 1024, on one GPU.
name: gpt-345m
model:
  preset: gpt-345m
training:
  seq_len: 1024
  global_batch: 64
  precision: bf16
hardware:
  device: cuda
  devices_per_node: 1
