# Eight simulated H200s, each serving Llama 3.1 8B.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000, max_sequences: 1048576, slo_ttft: 2s, slo_ttft_slowdown: 5, slo_itl: 50ms }
  router:  { kind: router }
  decode:
    kind: decode
    engine: sim
    replicas: 8
    sim_kv_tokens: 945029
    sim_transfer_rate: 46GiB
    block_size: 512
    max_batch: 256
    profile: >-
      {"step": 4.3e-3, "stream": 4e-5, "stream_context": 3.1e-8, "prompt_token": 1.6e-5, "prompt_context": 7.5e-10,
       "request": 0.0135, "start": 60, "kv_token_bytes": 131072}
edges:
  - gateway -> router -> decode
