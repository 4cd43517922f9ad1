"""Completes prompts with a model that vLLM splits over CPU workers, which talk through tutti.

It needs a build of vLLM for CPUs. vLLM starts the workers itself.

VLLM_PLUGINS=tutti python examples/vllm_generate.py --tensor-parallel-size 2
"""

import argparse

from vllm import LLM, SamplingParams

PROMPTS = ["The capital of France is", "An orchestra is made up of"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--pipeline-parallel-size", type=int, default=1)
    llm = LLM(**vars(parser.parse_args()), kv_cache_memory_bytes=2**30)
    for result in llm.generate(PROMPTS, SamplingParams(temperature=0, max_tokens=16)):
        print(repr(result.prompt + result.outputs[0].text))


if __name__ == "__main__":  # The workers import this file too.
    main()
