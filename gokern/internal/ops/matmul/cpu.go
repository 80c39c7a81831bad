package matmul

import "gokern/gokern/internal/ops"

func (j job) onCPU(m ops.Memory) error { panic("to write") }
