"""The ops that only DeepSeek-V4 needs: their recording, their arguments, and their kernels."""
