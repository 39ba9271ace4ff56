# Which live-parameter, reuse, prefetch and persistence values, with ZeRO-3 on 8 GPUs?
name: gpt-345m-zero3
model:
  preset: gpt-345m
training:
  seq_len: 1024
  global_batch: 64
hardware:
  devices_per_node: 8
search:
  engines: [deepspeed]
  space: {stage: 3}
