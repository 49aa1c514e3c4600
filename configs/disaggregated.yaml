# One process computes prompts and hands their KV cache to two others, which generate.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill: { kind: prefill, placement: process }
  decode:  { kind: decode, replicas: 2, placement: process, kv_cache: 512MiB }
edges:
  - gateway -> router -> prefill -> decode
  # With this edge too, the router decides for each request whether a prefill worker pays.
  # - router -> decode
