package rows

import "gokern/gokern/internal/ops"

func (j backwardJob) planGPU(b *ops.Builder) error { return b.Refuse("has no GPU plan for %s", j.name) }
