"""Has the whole engine continue the JSON prompts of argv[2] with the model of argv[1], and prints a report as JSON."""

import json
import sys

from vllm import LLM, SamplingParams


class Counters:
    """Mixed into the worker, which is where the model is compiled and run."""

    def counters(self):
        from vllm.compilation.counter import compilation_counter

        return {"vllm": vars(compilation_counter), "cupola": sys.modules["cupola"].stats()}


def main():
    engine = LLM(
        sys.argv[1],
        dtype="float32",
        max_model_len=256,
        max_num_batched_tokens=16,
        max_num_seqs=4,
        kv_cache_memory_bytes=1 << 28,
        worker_extension_cls="generate.Counters",
    )
    outputs = engine.generate(json.loads(sys.argv[2]), SamplingParams(temperature=0, max_tokens=16, ignore_eos=True))
    completions = [
        {"prompt": each.prompt_token_ids, "tokens": list(each.outputs[0].token_ids), "text": each.outputs[0].text}
        for each in outputs
    ]
    print(json.dumps({"completions": completions, **engine.collective_rpc("counters")[0]}))


if __name__ == "__main__":
    main()
