"""PyPI's CUDA build of torch on a simulated H100: `python -m tests.support.cuda_sim ARGUMENTS` is a Python on it.

The C++ files stand in for the CUDA runtime, cuBLAS and NCCL. docs/development.md says what that can and cannot show.
"""
