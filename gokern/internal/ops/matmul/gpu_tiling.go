package matmul

import (
	"iter"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// maxSwapped is the most rows that always go along the instruction's N. More are as well off in a tile of 64.
const maxSwapped = 32

func (j job) chooseTiling(gpu *driver.Properties) (tiling, *ops.Ranking) {
	if j.fusion != nil {
		return j.fusedTiling(gpu), nil
	}
	if j.im2col != nil {
		return j.bestTiling(gpu)
	}
	return ops.ChooseByClass(j.m(), func(rows int64) (tiling, *ops.Ranking) {
		j.out, j.a = j.out.WithRows(rows), j.a.WithRows(rows)
		return j.bestTiling(gpu)
	})
}

func (j job) bestTiling(gpu *driver.Properties) (tiling, *ops.Ranking) {
	swaps := []bool{j.m() <= maxSwapped && j.m() < j.n() && j.im2col == nil}
	if j.tf32 && majorOf(j.oriented(tiling{swap: swaps[0]}).b) != kMajor {
		swaps[0] = !swaps[0]
	}
	first := j.oriented(tiling{swap: swaps[0]})
	skinny := first.skinny(gpu)
	if skinny.swap = swaps[0]; first.n() <= maxSwapped {
		return skinny, nil
	}
	// Tiles are finer along N, so the transpose may fill the GPU better. It would read a bias or residual uncoalesced.
	if !swaps[0] && j.im2col == nil && !j.hasBiasOrResidual() && j.transposed().store(tiling{n: chunk}) == transposedTMAStore {
		swaps = append(swaps, true)
	}
	best, ranking := ops.Choose(gpu, wgmmaCostsByArch, ops.Nanoseconds, j.candidates(gpu, swaps), (*wgmmaCosts).nanoseconds)
	if ranking == nil {
		return skinny, nil
	}
	return best.tiling, ranking
}

func (j job) hasBiasOrResidual() bool { return present(j.bias) || present(j.residual) }

// skinny returns the tiling for a few columns, where all that counts is to keep memory busy: about a block for each SM, small
// enough that the next kernel's can start beside it.
func (j job) skinny(gpu *driver.Properties) tiling {
	t := tiling{m: 64, warpgroups: 1, clusterM: 1, clusterN: 1, clusterK: 1, blocksPerSM: 3, pdl: true}
	t.n = max(ops.PowerOfTwo(min(j.n(), maxSwapped)), 8)
	if j.joined.Gated && j.joined.alongM {
		t.m = 128 // of the gate and of up, which one warpgroup must hold
	}
	switch tiles := j.scheduler(t.m, t.n, 1).Count(); {
	case t.m == 128 && 4*tiles > 3*gpu.SMs:
		t.blocksPerSM, t.pdl = 2+ops.Bit(ops.CeilDiv(tiles, gpu.SMs) == 3), tiles <= gpu.SMs
	case tiles > 2*gpu.SMs:
		t.blocksPerSM, t.pdl = 4, false
	case 2*tiles > 3*gpu.SMs:
		t.m, t.warpgroups, t.blocksPerSM = 128, 2, 2
	default:
		t.clusterK = max(min((gpu.SMs+tiles*2/3)/tiles, j.kTiles()/8, gpu.Cluster), 1)
	}
	return t
}

// candidate is a tiling, with what follows from it for one job.
type candidate struct {
	tiling
	problem *problem
	store   store
	stages  int64
}

// Cluster shapes, as M, N and K.
var (
	wholeKClusters = [][3]int64{{1, 1, 1}, {1, 2, 1}, {2, 1, 1}, {2, 2, 1}}
	splitKClusters = [][3]int64{{1, 1, 2}, {1, 1, 3}, {1, 1, 4}, {1, 1, 6}, {1, 1, 8}, {2, 1, 2}, {1, 2, 2}, {2, 1, 3}, {1, 2, 3}, {2, 2, 2}}
)

// candidates yields the tilings that are worth ranking, in each of the orientations.
func (j job) candidates(gpu *driver.Properties, swaps []bool) iter.Seq[candidate] {
	return func(yield func(candidate) bool) {
		for _, swap := range swaps {
			oriented := j.oriented(tiling{swap: swap})
			problem := oriented.problem(gpu)
			for t := range oriented.tiles() {
				if t.swap = swap; !oriented.inEachCluster(problem, t, yield) {
					return
				}
			}
		}
	}
}

// inEachCluster yields a tile in each cluster that suits it, with and without PDL. It reports whether more are wanted.
func (j job) inEachCluster(p *problem, t tiling, yield func(candidate) bool) bool {
	for _, clusters := range [][][3]int64{wholeKClusters, splitKClusters} {
		if t.clusterK = clusters[0][2]; t.clusterK > 1 && (t.pingpong || t.m > 128 || t.n < 32 || t.n > 192-32*ops.Bit(j.joined.Gated)) {
			continue
		}
		c := candidate{tiling: t, problem: p, store: j.store(t)}
		shared := j.sharedLayout(t, c.store)
		_, c.stages = shared.depths(t.room(p.gpu))
		for _, cluster := range clusters {
			c.clusterM, c.clusterN, c.clusterK = cluster[0], cluster[1], cluster[2]
			if !j.fits(p.gpu, c.tiling) || !j.suits(c.tiling) || (c.clusterK > 1 && c.reductionBytes() > c.stages*shared.stage) {
				continue
			}
			for _, c.pdl = range []bool{true, false} {
				if !yield(c) {
					return false
				}
			}
		}
	}
	return true
}

// suits reports whether a cluster has neighbours to multicast to, and whether its split-K reduction is cheap enough.
func (j job) suits(t tiling) bool {
	return (t.clusterM == 1 || (j.m() > t.m && j.im2col == nil)) && (t.clusterN == 1 || j.n() > t.n) &&
		(t.clusterK < 6 || t.n <= 64) && (t.clusterK == 1 || t.clusterK == t.cluster() || j.outInRows())
}

// tiles yields each size of tile for which this call's epilogue leaves the registers.
func (j job) tiles() iter.Seq[tiling] {
	families := []struct {
		m, warpgroups, least, most int64
		pingpong                   bool
	}{
		{64, 1, 16, 256, false}, {128, 2, 16, 256, false}, {192, 3, 112, 192, false}, {256, 2, 96, 192, false},
		{128, 2, 112, 192, true},
	}
	grain, maxColumns, how := int64(16), int64(256), j.store(tiling{n: chunk})
	if majorOf(j.b) == mnMajor {
		grain = 64 // anything else would straddle swizzle atoms
	} else if how == transposedTMAStore {
		grain = 8 // along the result's rows, that would store halves of sectors
	}
	if j.joined.Gated && how == tmaStore && j.kTiles() < 32 {
		grain = 32 // or the result's half as many columns would end in halves of sectors, which only a long k hides
	}
	if (how == tmaStore && !present(j.residual) && j.hasVectorEpilogue(2)) || (how == transposedTMAStore && !j.hasBiasOrResidual()) {
		maxColumns = 384
		if j.joined.biased() {
			maxColumns = 352 - 32*ops.Bit(j.joined.Gated)
		}
	}
	return func(yield func(tiling) bool) {
		for _, f := range families {
			for n := ops.RoundUp(f.least, grain); n <= f.most; n += grain {
				t := tiling{m: f.m, n: n, warpgroups: f.warpgroups, pingpong: f.pingpong, blocksPerSM: 1}
				roomy := t.mmaM()*n <= maxColumns && (f.warpgroups < 3 || maxColumns > 256) && (n != 192 || how != stagedStore)
				if roomy && (how != transposedTMAStore || n > maxSwapped) && !yield(t) {
					return
				}
			}
		}
	}
}
