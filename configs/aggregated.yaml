# One worker computes prompts and generates, in the same process as the gateway.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:  { kind: decode }
edges:
  - gateway -> router -> decode
