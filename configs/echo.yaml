# Answers each request with its own prompt. It needs no model, so it suits trying out a client.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:  { kind: decode, engine: echo }
edges:
  - gateway -> router -> decode
