"""Measure every figure of docs/gpu.md, beside llama.cpp's. Nothing else may be using the card.

    python -m tools.gpu_figures --large 27b.gguf --v4 v4.gguf --llama-bench PATH --json figures.jsonl \\
        --small Q8_0.gguf --fixture FILE.jsonl --baseline LOGITS.npz --unquantized F16.gguf --text PROSE.txt

tools/synthetic_gguf.py writes the first two models. Their drafters are random too, and are written to the
temporary folder when needed. The baseline is made on the CPU if it does not exist yet, so it can come from
another machine. FORERUN_* variables choose the backend and other settings.

--only lists parts in the order to run them, each as MODEL.PART, MODEL (its usual parts) or PART (of each
model). A model stays loaded while its parts follow each other. A part that fails stops no other.
"""
