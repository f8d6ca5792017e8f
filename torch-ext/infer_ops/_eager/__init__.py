"""The plain PyTorch back end, for devices without Triton. It computes in fp32, in blocks of bounded size."""
