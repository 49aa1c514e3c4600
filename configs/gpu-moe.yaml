# Qwen3-30B-A3B on one host with four GPUs of 80 GB. Two compute prompts together. The other two each attend to their own
# streams and hold half of the experts. This graph has not been run on GPUs: see docs/gpu.md.
version: 1
model: Qwen/Qwen3-30B-A3B
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill: { kind: prefill, device: cuda, tensor_parallel: 2, expert_parallel: 2 }
  decode:  { kind: decode, device: cuda, data_parallel: 2, expert_parallel: 2, max_batch: 256 }
edges:
  - gateway -> router -> prefill -> decode
