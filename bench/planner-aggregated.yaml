# For planner.py. Each replica is four simulated A100s with Llama 3.1 70B, and the planner has its defaults.
version: 1
nodes:
  gateway: { kind: gateway, max_sequences: 1048576, slo_ttft: 2s, slo_ttft_slowdown: 5, slo_itl: 50ms }
  router:  { kind: router }
  planner: { kind: planner, gpu_budget: 128 }
  decode:
    { kind: decode, replicas: 3, engine: sim, gpu: a100, sim_model: Llama-3.1-70B, tensor_parallel: 4,
      block_size: 64, max_batch: 256 }
edges:
  - gateway -> router -> decode
