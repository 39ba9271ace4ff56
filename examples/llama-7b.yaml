# Full fine-tuning on one node of 8 H100s, with both engines.
name: llama-7b
model:
  preset: llama-7b
training:
  seq_len: 2048
  global_batch: 16
hardware:
  gpu: H100
  devices_per_node: 8
