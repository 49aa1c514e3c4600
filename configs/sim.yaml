# A disaggregated cluster of simulated workers. It needs no model, so it suits trying out routing, scaling and faults.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  prefill: { kind: prefill, engine: sim, replicas: 2, placement: process }
  decode:  { kind: decode, engine: sim, replicas: 4, placement: process }
edges:
  - gateway -> router -> prefill -> decode
  # The router decides for each request whether a prefill worker pays.
  - router -> decode
