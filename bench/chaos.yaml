# The graph of chaos.py. The nodes in the main process are never harmed, so a leak in any kind shows in its memory.
version: 1
nodes:
  gateway: { kind: gateway }
  steady-router: &router { kind: router, max_queue: 24 }
  router: { <<: *router, placement: process, heartbeat_timeout: 1s, restart_backoff: 10ms }
  steady-decode: &worker { kind: decode, engine: sim, sim_step: 2ms, kv_cache: 6MiB, max_batch: 6, kv_lease: 2s }
  steady-prefill: { <<: *worker, kind: prefill }
  decode: &child { <<: *worker, replicas: 3, placement: process, heartbeat_timeout: 1s, restart_backoff: 10ms }
  prefill: { <<: *child, kind: prefill, replicas: 2 }
edges:
  - gateway -> router -> prefill -> decode
  - gateway -> steady-router -> steady-prefill -> steady-decode
  - steady-router -> prefill -> steady-decode
  - router -> steady-prefill -> decode
  - router -> decode
  - steady-router -> steady-decode
