# For agents that share a server with other traffic, and send nvext.agent_hints and nvext.cache_control.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000, max_pin_ttl: 1h }
  router:  { kind: router }
  decode:
    kind: decode
    kv_cache: 256MiB
    host_cache: 1GiB     # Holds the pins, and what the pool evicts.
    pin_quota: 768MiB
    prefill_chunk: 128   # An urgent request waits for the step in flight, so steps are kept short.
edges:
  - gateway -> router -> decode
