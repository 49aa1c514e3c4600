# For build/examples/guardrail, which registers the kind `guardrail`.
version: 1
model: HuggingFaceTB/SmolLM2-135M-Instruct
nodes:
  gateway: { kind: gateway, port: 8000 }
  guardrail:
    kind: guardrail
    placement: process
    refuse: launch codes
    redact: Project Bluebird
  router:  { kind: router }
  decode:  { kind: decode }
edges:
  - gateway -> guardrail -> router -> decode
