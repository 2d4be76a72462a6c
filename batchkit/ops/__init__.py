"""Operations that are differentiable in every framework."""
