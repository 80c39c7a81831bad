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
	swap := j.m() <= mostSwapped && j.m() < j.n() && j.patches == nil
	if j.tf32 && lieOf(j.oriented(tiling{swap: swap}).b) != deep {
		swap = !swap
	}
	j = j.oriented(tiling{swap: swap})
	best, least := j.streaming(gpu), math.Inf(1)
	if j.n() > mostSwapped {
		for t := range j.candidates() {
			if cost := j.cost(gpu, t); cost < least {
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
	if tiles := j.order(t.m, t.n, 1).Count(); 2*tiles > 3*gpu.SMs {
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
	if present(j.residual) || !j.inAlignedRuns(2) || j.exit(tiling{n: chunk}) != byCopyEngine {
		mostSums = 256
	}
	return func(yield func(tiling) bool) {
		for _, f := range families {
			for n := ops.CeilDiv(f.least, grain) * grain; n <= f.most; n += grain {
				for _, cluster := range [][3]int64{{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 6}} {
					t := tiling{m: f.m, n: n, groups: f.groups, turns: f.turns, clusterM: cluster[0], clusterN: cluster[1], split: cluster[2], resident: 1}
					splits := t.split == 1 || (t.m <= 128 && (n == 64 || n == 128))
					roomy := t.slabs()*n <= mostSums && (f.groups < 3 || mostSums > 256) && (n != 192 || j.exit(t) != byRows)
					if j.fits(t) && splits && roomy && (j.patches == nil || t.cluster() == t.split) && (t.m > 64 || t.cluster() == t.split) && !yield(t) {
						return
					}
				}
			}
		}
	}
}

// cost ranks tilings by an estimate of their nanoseconds, less what all of them share. Its constants are fitted to make
// the right choice among timings of every candidate, on shapes of all kinds, on an H100.
func (j job) cost(gpu *driver.Properties, t tiling) float64 {
	places := gpu.SMs
	if t.cluster() > 2 {
		places = places * 10 / 11 // a cluster lies within one group of multiprocessors, which leaves some over
	}
	clusters := j.order(t.m*t.clusterM, t.n*t.clusterN, 1).Count()
	waves := float64(ops.CeilDiv(clusters, places/t.cluster()))
	busy, m, n := float64(clusters*t.cluster())/waves, float64(t.m), float64(t.n)
	_, stages := j.ring(gpu, t)

	// A step is one stage's products. Sharing b saves less than its bytes would suggest.
	lines := straddling(j.a)*float64(min(t.m, j.m()))/float64(t.clusterN) + straddling(j.b)*n*(1-0.16*flag(t.clusterM > 1))
	tensorCores, sharedMemory, l2 := 0.532*m*n/32, 0.597*(2*m+n*(1+m/64)), 0.00759*lines*busy
	step := ops.Slowest(tensorCores, sharedMemory, l2, 128, 1270/float64(stages-1))

	// An epilogue is hidden if the groups take turns, except for the last.
	slow := 0.052 * (2*flag(j.activation != "" && j.activation != "relu") + flag(j.exit(t) == byRows))
	epilogues := m * n * ((waves-1)*(0.052+slow)*flag(!t.turns) + 0.094 + slow/2)
	if t.turns && waves > 2 { // the ring then has no pause in which to catch up
		step *= 1 + 0.03*flag(t.cluster() == 1) + 0.03*flag(slow > 0 && t.n%chunk != 0)
	}
	return waves*float64(ops.CeilDiv(j.steps(), t.split))*step + epilogues +
		flag(t.split > 1)*(2000+0.172*m*n) + flag(t.cluster() > t.split)*1200
}

// straddling returns what an operand's lines cost to load if they do not start on L2's lines, or even its sectors.
func straddling(v ops.View) float64 {
	return 1 + 0.86*flag(pitch(v)%panelLine != 0) + 0.5*flag(pitch(v)%32 != 0)
}

func flag(b bool) float64 { return float64(ops.Bit(b)) }
