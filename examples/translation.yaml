# An encoder-decoder on two nodes, with short sequences and a large batch.
name: translation
model:
  preset: translation
training:
  seq_len: 32
  global_batch: 16384
  precision: fp16
hardware:
  nodes: 2
  devices_per_node: 8
