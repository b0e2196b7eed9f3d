"""The ops that only DeepSeek-V4 needs: their recording, and their kernels."""
