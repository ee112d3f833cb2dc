"""Operations tuned for XLA's CPU backend. Each matches a standard one in value and gradient."""
