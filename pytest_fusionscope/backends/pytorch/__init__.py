"""The traces of torch.profiler, on a CPU or a GPU, and the fused calls of PyTorch itself."""
