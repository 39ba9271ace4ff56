# A 16B model on 8 GPUs in fp16, where the optimizer may have to live on the host.
name: codegen-16b
model:
  preset: codegen-16b
training:
  seq_len: 100
  global_batch: 8
  precision: fp16
hardware:
  devices_per_node: 8
  host_memory_gib: 465
