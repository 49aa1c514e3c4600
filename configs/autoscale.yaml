# A planner sizes both pools for the gateway's latency targets, and ends every worker after five idle minutes. The next
# request waits about a second while they start again. The log has each decision with its reason.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000, slo_ttft: 2s, slo_ttft_slowdown: 5, slo_itl: 100ms }
  router:  { kind: router }
  # A worker on a CPU counts as one GPU. Keep the budget within the host's cores, or new workers only slow the others.
  planner: { kind: planner, gpu_budget: 4, interval: 2s, scale_down_delay: 30s, idle_delay: 5m }
  # The two nodes differ in nothing but their kind, so a running worker can switch between them.
  prefill: &worker { kind: prefill, placement: process, threads: 1, kv_cache: 256MiB, min_replicas: 0, max_replicas: 3 }
  decode:  { <<: *worker, kind: decode }
edges:
  - gateway -> router -> prefill -> decode
