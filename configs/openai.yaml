# Servers of any other engine that has OpenAI's routes, which run already.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000 }
  router:  { kind: router }
  decode:
    kind: decode
    engine: openai
    urls: [http://127.0.0.1:8101, http://127.0.0.1:8102]
edges:
  - gateway -> router -> decode
