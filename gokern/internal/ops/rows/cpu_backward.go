package rows

import (
	"gokern/gokern/internal/fault"
	"gokern/gokern/internal/ops"
)

func (j backwardJob) onCPU(ops.Memory) error { return fault.New(fault.Internal, "has no CPU code") }
