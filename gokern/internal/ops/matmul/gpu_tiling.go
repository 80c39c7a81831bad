package matmul

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

func (j job) chooseTiling(gpu *driver.Properties) tiling {
	t := tiling{m: 128, n: 256, groups: 2, clusterM: 2, clusterN: 1, split: 1}
	t.swap = j.m() <= 128 && j.m() < j.n()
	if j.tf32 && lieOf(j.oriented(t).b) != deep {
		t.swap = !t.swap
	}
	j = j.oriented(t)
	if j.n() <= 128 {
		t.m, t.n, t.groups, t.clusterM = 64, max(ops.PowerOfTwo(j.n()), 8), 1, 1
		t.split = max(min(gpu.SMs/j.order(t.m, t.n, 1).count(), j.steps()/4, 8), 1)
	} else if j.order(t.m, t.n, 1).count() < gpu.SMs/2 {
		t.n, t.clusterM = 128, 1
	}
	return t
}

func (j job) resident(gpu *driver.Properties, t tiling) int64 {
	if t.groups == 1 && t.slabs()*t.n <= 128 && j.order(t.m, t.n, 1).count()*t.split > gpu.SMs {
		return 2
	}
	return 1
}
