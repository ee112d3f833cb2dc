"""The experiments of MDA-BN (Owais et al., 2021)."""
