# DeepSeek-R1 on 64 simulated GPUs of a GB200 NVL72 rack. Four replicas of 8 compute prompts. One of 32 decodes, with 8
# of a layer's 256 experts on each GPU. The times are a roofline's, with no measurement of a GB200 behind them.
version: 1
nodes:
  gateway: { kind: gateway, port: 8000, max_sequences: 1048576, slo_ttft: 2s, slo_ttft_slowdown: 5, slo_itl: 30ms }
  router:  { kind: router }
  prefill:
    <<: &worker { engine: sim, gpu: gb200, sim_model: deepseek-ai/DeepSeek-R1, kv_dtype: fp8, block_size: 512 }
    kind: prefill
    replicas: 4
    tensor_parallel: 8
    expert_parallel: 8
    prefill_chunk: 8192
  decode:
    <<: *worker
    kind: decode
    data_parallel: 32
    expert_parallel: 32
    max_batch: 1024
edges:
  - gateway -> router -> prefill -> decode
