"""A model that is larger than a cap on the card's memory: Forerun and llama.cpp by turns, with their peaks.

    python -m tools.placement_figures MODEL.gguf GIB [--peer LLAMA_BIN] [--set n_cpu_moe=30] [--profile]

Both sides take one sequence of random tokens, so that rows choose varied experts even with random weights.
Forerun is loaded once for both tests. llama.cpp is loaded for each test and each set of its flags, with as
many feed-forward weights on the card as then fit, and its best set counts. All of them stay loaded, so the
card needs several times the cap. It needs nvidia-ml-py.
"""

PROMPT = 2048
GIB = 2**30
