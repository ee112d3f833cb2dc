"""The experiments of B-DDLN (Zhang, Chen, Sun and Luo, 2021)."""
