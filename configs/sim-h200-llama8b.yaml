# Eight simulated H200s, each serving Llama 3.1 8B. The profile and the pool are fitted to timings that NVIDIA's Dynamo
# project published of nvidia/Llama-3.1-8B-Instruct-FP8 under vLLM. See docs/timing.md.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000, max_sequences: 1048576, slo_ttft: 2s, slo_ttft_slowdown: 5, slo_itl: 50ms }
  router:  { kind: router }
  decode:
    kind: decode
    engine: sim
    replicas: 8
    gpu: h200
    sim_model: nvidia/Llama-3.1-8B-Instruct-FP8
    sim_kv_tokens: 945029
    sim_start: 60s  # A guess.
    block_size: 512
    max_batch: 256
    profile:
      version: 1
      description: Llama 3.1 8B in fp8 on an H200
      step: 4.388e-3
      stream: 3.851e-5
      stream_context: 2.932e-8
      prompt_token: 1.411e-5
      prompt_context: 9.838e-10
      request: 1.416e-2
edges:
  - gateway -> router -> decode
