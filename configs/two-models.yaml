# Two models behind one gateway. The `model` of a request picks the workers: `small` or `echo`.
# A model is called by its `served_name`, or else by its source or engine, and not by its node's name.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  small:   { kind: decode, model: HuggingFaceTB/SmolLM2-135M-Instruct, served_name: small }
  mirror:  { kind: decode, engine: echo }
edges:
  - gateway -> router -> small
  - router -> mirror
