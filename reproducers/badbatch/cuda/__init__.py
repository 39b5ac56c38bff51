"""What is known of CUDA without torch: its error texts, its logs, and the GPUs of a host."""
