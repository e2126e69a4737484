"""A GPT-2 executor with NumPy kernels. examples/gpt2.py is its command line."""
