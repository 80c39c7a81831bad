"""The decoder: a language model whose token loop runs in Go."""
