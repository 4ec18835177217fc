"""Operations on tensors that PyTorch differentiates, casts or traces. Only such a call imports this, and PyTorch."""
