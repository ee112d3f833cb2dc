"""The experiments of DC-Net (Zhang, Lu, Wang et al., 2022)."""
