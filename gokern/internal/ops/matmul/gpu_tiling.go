package matmul

import (
	"iter"
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// mostSwapped is the most rows that go along the instruction's N. More are as well off in a tile of 64.
const mostSwapped = 32

func (j job) chooseTiling(gpu *driver.Properties) tiling {
	swap := j.m() <= mostSwapped && j.m() < j.n()
	if j.tf32 && lieOf(j.oriented(tiling{swap: swap}).b) != deep {
		swap = !swap
	}
	j = j.oriented(tiling{swap: swap})
	best, least := j.streaming(gpu), math.Inf(1)
	if j.n() > mostSwapped {
		for t := range j.candidates() {
			if cost := j.nanoseconds(gpu, t); cost < least {
				best, least = t, cost
			}
		}
	}
	best.swap = swap
	return best
}

// streaming returns the tiling for a few columns, where all that counts is to keep memory busy: a block or so for each
// multiprocessor, small enough that the next kernel's can start beside it.
func (j job) streaming(gpu *driver.Properties) tiling {
	t := tiling{m: 64, n: max(ops.PowerOfTwo(min(j.n(), mostSwapped)), 8), groups: 1, clusterM: 1, clusterN: 1, split: 1, resident: 3}
	if tiles := j.order(t.m, t.n, 1).count(); 2*tiles > 3*gpu.SMs {
		t.m, t.groups, t.resident = 128, 2, 2
	} else {
		t.split = max(min((gpu.SMs+tiles*2/3)/tiles, j.steps()/8, 4+4*ops.Bit(j.steps() >= 256)), 1)
	}
	return t
}

// candidates yields each tiling that is best for some shape, if this call's epilogue leaves it the registers.
func (j job) candidates() iter.Seq[tiling] {
	families := []struct {
		m, groups, least, most int64
		turns                  bool
	}{
		{64, 1, 16, 256, false}, {128, 2, 16, 256, false}, {192, 3, 112, 192, false}, {256, 2, 96, 192, false},
		{128, 2, 112, 192, true},
	}
	grain, mostSums := int64(16), int64(384)
	if lieOf(j.b) == wide {
		grain = 64 // anything else would straddle lines
	}
	if present(j.residual) || !j.inAlignedRuns(2) || j.tf32 {
		mostSums = 256
	}
	return func(yield func(tiling) bool) {
		for _, f := range families {
			for n := ops.CeilDiv(f.least, grain) * grain; n <= f.most; n += grain {
				for _, cluster := range [][3]int64{{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 6}} {
					t := tiling{m: f.m, n: n, groups: f.groups, turns: f.turns, clusterM: cluster[0], clusterN: cluster[1], split: cluster[2], resident: 1}
					splits := t.split == 1 || (t.m <= 128 && (n == 64 || n == 128))
					roomy := t.slabs()*n <= mostSums && (f.groups < 3 || mostSums > 256)
					if j.fits(t) && splits && roomy && (t.m > 64 || t.cluster() == t.split) && !yield(t) {
						return
					}
				}
			}
		}
	}
}

// nanoseconds estimates a tiling's time. The constants are fitted to timings of every candidate on shapes of all kinds,
// on an H100. A step is one stage's products, and takes as long as the slowest of what it needs.
func (j job) nanoseconds(gpu *driver.Properties, t tiling) float64 {
	slowest := func(times ...float64) (total float64) {
		for _, time := range times {
			total += math.Pow(time, 6) // a near tie costs more than either
		}
		return math.Pow(total, 1.0/6)
	}
	flag := func(b bool) float64 { return float64(ops.Bit(b)) }
	places := gpu.SMs
	if t.cluster() > 2 {
		places = places * 10 / 11 // a cluster lies within one group of multiprocessors, which leaves some over
	}
	clusters := j.order(t.m*t.clusterM, t.n*t.clusterN, 1).count()
	waves := float64(ops.CeilDiv(clusters, places/t.cluster()))
	active, m, n := float64(clusters*t.cluster())/waves, float64(t.m), float64(t.n)
	_, stages := j.ring(gpu, t)

	lines := float64(min(t.m, j.m()))/float64(t.clusterN) + n
	tensorCores, sharedMemory := 0.544*m*n/32, 0.422*(2*m+n*(1+m/64))
	step := slowest(tensorCores, sharedMemory, 0.009*lines*active, 957/float64(stages-1))
	epilogue := 0.04 * m * n * (1 + 2*flag(j.activation != "" && j.activation != "relu") + flag(j.exit(t) != byCopyEngine))
	busy := waves*float64(ops.CeilDiv(j.steps(), t.split))*step + (waves-1)*epilogue*flag(!t.turns)
	memory := float64(j.a.Bytes()+j.b.Bytes()+j.out.Bytes()) / 2900
	return slowest(busy, memory) + 0.42*epilogue + flag(t.split > 1)*(973+0.219*m*n) + 1240*flag(t.cluster() > t.split)
}
