# A model whose state does not fit the card, so it has to be offloaded.
name: opt-offload
model:
  preset: opt-2.7b
training:
  seq_len: 1024
  global_batch: 32
hardware:
  memory_gib: 24
