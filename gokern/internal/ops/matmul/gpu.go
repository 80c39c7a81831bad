package matmul

import "gokern/gokern/internal/ops"

func (j job) planGPU(b *ops.Builder) error { return b.Refuse("to write") }
