"""Takes the place of vLLM's worker, whose kernels are released for GPUs only. It runs the model with transformers, one
request at a time, and keeps no KV in vLLM's blocks. The API server, the scheduler, its cache and its events are vLLM's.
"""

import numpy as np
import torch
import transformers
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import LogprobsLists, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


class Sequence:
    def __init__(self, request):
        self.tokens, self.prompt_size = list(request.prefill_token_ids), request.prompt_len
        self.wishes, self.past, self.computed = request.sampling_params, None, 0
        self.generator = torch.Generator()
        self.generator.manual_seed(self.generator.seed() if self.wishes.seed is None else self.wishes.seed)

    @torch.inference_mode()
    def step(self, model):
        """Adds a token, and returns the log probabilities that the model gave."""
        result = model(torch.tensor([self.tokens[self.computed :]]), past_key_values=self.past, logits_to_keep=1)
        self.past, self.computed = result.past_key_values, len(self.tokens)
        self.tokens.append(self.draw(result.logits[0].clone()))
        return result.logits[0, 0].log_softmax(0)

    def draw(self, scores):
        wishes, so_far = self.wishes, torch.tensor([self.tokens])
        output = so_far[0, self.prompt_size :]
        for token, bias in (wishes.logit_bias or {}).items():
            scores[0, token] += bias
        if len(output) < wishes.min_tokens:
            scores[0, list(wishes.all_stop_token_ids)] = -torch.inf
        scores = transformers.RepetitionPenaltyLogitsProcessor(float(wishes.repetition_penalty))(so_far, scores)
        counts = output.bincount(minlength=scores.shape[1])
        scores -= wishes.frequency_penalty * counts + wishes.presence_penalty * (counts > 0)
        if wishes.temperature == 0:
            return int(scores.argmax())
        scores = transformers.MinPLogitsWarper(wishes.min_p)(so_far, scores / wishes.temperature)
        if wishes.top_k > 0:
            scores = transformers.TopKLogitsWarper(wishes.top_k)(so_far, scores)
        scores = transformers.TopPLogitsWarper(wishes.top_p)(so_far, scores)
        return int(scores.softmax(1).multinomial(1, generator=self.generator))


class Worker(WorkerBase):
    def init_device(self):
        self.sequences = {}

    def load_model(self):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(self.model_config.model, dtype=torch.float32)

    def get_supported_tasks(self):
        return ("generate",)

    def get_kv_cache_layer_configs(self):
        spec = AttentionSpec(block_size=self.cache_config.block_size, num_kv_heads=1, head_size=1, dtype=torch.float32)
        return {"layers.0": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self):
        return ["LBHNC"]

    def determine_available_memory(self):
        return 1 << 20

    def initialize_from_config(self, _config):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def reset_encoder_cache(self):
        pass

    def execute_model(self, plan):
        for name in plan.finished_req_ids:
            self.sequences.pop(name, None)
        self.sequences |= {request.req_id: Sequence(request) for request in plan.scheduled_new_reqs}
        computed = {request.req_id: request.num_computed_tokens for request in plan.scheduled_new_reqs}
        computed |= zip(plan.scheduled_cached_reqs.req_ids, plan.scheduled_cached_reqs.num_computed_tokens, strict=True)

        names, width = list(plan.num_scheduled_tokens), 1 + self.model_config.max_logprobs
        sampled = [[] for _ in names]
        table = LogprobsLists(
            np.zeros((len(names), width), int), np.zeros((len(names), width), np.float32), np.ones(len(names), int)
        )
        for row, name in enumerate(names):
            sequence = self.sequences[name]
            if computed[name] + plan.num_scheduled_tokens[name] == len(sequence.tokens):
                logprobs = sequence.step(self.model)
                sampled[row] = sequence.tokens[-1:]
                listed = sampled[row] + logprobs.topk(width - 1).indices.tolist()
                table.logprob_token_ids[row], table.logprobs[row] = listed, logprobs[listed].numpy()
                table.sampled_token_ranks[row] = (logprobs >= logprobs[listed[0]]).sum()
        return ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled, logprobs=table)
