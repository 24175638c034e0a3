"""Training-mode batch norm fused with SiLU."""
