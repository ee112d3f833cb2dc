"""The experiments of BLCov (Wu and Duan, 2022)."""
