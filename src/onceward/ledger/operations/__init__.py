"""Operations: their rows, their changes of state, their locks and their delivery."""
