"""Has the whole engine continue each JSON batch of token lists in argv[2], with the bfloat16 model of argv[1]."""

import json
import sys

from vllm import LLM, SamplingParams


def completion(output):
    (answer,) = output.outputs
    chosen = [step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)]
    return {"prompt": output.prompt_token_ids, "tokens": list(answer.token_ids), "log_probabilities": chosen}


def main():
    engine = LLM(
        sys.argv[1],
        dtype="bfloat16",
        skip_tokenizer_init=True,
        max_model_len=512,
        max_num_batched_tokens=256,
        max_num_seqs=32,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=1 << 28,
        gpu_memory_utilization=0.1,
        attention_backend="FLASH_ATTN",
        worker_extension_cls="generate.Counters",
    )
    sampling = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0)
    batches = [
        [completion(each) for each in engine.generate([{"prompt_token_ids": ids} for ids in batch], sampling)]
        for batch in json.loads(sys.argv[2])
    ]
    print(json.dumps({"batches": batches, **engine.collective_rpc("counters")[0]}))


if __name__ == "__main__":
    main()
