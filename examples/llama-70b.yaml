# A 70B Llama on 64 H100s. `autotune estimate` needs none of them.
name: llama-70b
model:
  preset: llama-70b
training:
  seq_len: 4096
  global_batch: 256
hardware:
  gpu: H100
  nodes: 8
  devices_per_node: 8
