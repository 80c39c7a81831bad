package fp8

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// tiling is the shape of kernels/fp8/wgmma.cuh for a job.
type tiling struct {
	warpgroups, n, chunks int64 // a tile is 64 rows of a for each warpgroup, by n of b in so many chunks
	clusterM, clusterK    int64
	blocksPerSM           int64
}

const (
	widestChunk = 192 // whose sums fit the registers beside as many totals
	skinnyRows  = 32  // with so few of b, all that counts is to keep memory busy
)

func (t tiling) m() int64       { return 64 * t.warpgroups }
func (t tiling) mmaN() int64    { return t.n / t.chunks }
func (t tiling) cluster() int64 { return t.clusterM * t.clusterK }

// blockColumns returns the columns of a chunk for which the kernel takes one scale, if b has them by blocks.
func (t tiling) blockColumns() int64 {
	if shared := min(t.mmaN()&-t.mmaN(), blockSide); shared >= 32 {
		return shared
	}
	return t.mmaN()
}

func (t tiling) movesRegisters() bool { return t.warpgroups > 1 && t.n+t.mmaN() >= 224 }
func (t tiling) threads() int64       { return 128*t.warpgroups + 64<<ops.Bit(t.movesRegisters()) }

// hasRegisters reports whether a thread can have its sums, totals, fragments and addresses.
func (j job) hasRegisters(t tiling) bool {
	if t.movesRegisters() {
		return t.blocksPerSM == 1 && t.n+t.mmaN() <= 2*widestChunk
	}
	warps := ops.CeilDiv(t.threads()/ops.WarpSize*t.blocksPerSM, 4) // in a quarter of an SM
	return (t.n+t.mmaN())/2+32+24*ops.Bit(j.packed()) <= min(512/warps/8*8, 255)
}

// fits reports whether the kernel can be built with a tiling.
func (j job) fits(gpu *driver.Properties, t tiling) bool {
	return t.n%(8*t.chunks) == 0 && (t.mmaN() <= 128 || t.mmaN()%16 == 0) && t.mmaN() <= widestChunk && j.hasRegisters(t) &&
		(!j.gated || t.warpgroups == 2) && t.cluster() <= gpu.Cluster && t.clusterK <= j.kTiles() &&
		(t.clusterM == 1 || (t.n%16 == 0 && t.clusterK == 1))
}

// inRowClass returns the side with the rows of its [ops.RowClass], for choosing a tiling.
func (s side) inRowClass() side {
	rows := ops.RowClass(s.rows)
	if s.height == s.rows {
		s.height = rows
	}
	s.rows = rows
	return s
}

func (j job) chooseTiling(gpu *driver.Properties) tiling {
	if j.swapped {
		j.b = j.b.inRowClass()
	} else {
		j.a = j.a.inRowClass()
	}
	if j.isSkinny() {
		return j.skinny(gpu)
	}
	best, least := tiling{}, math.Inf(1)
	for _, n := range []int64{256, 224, 208, 192, 160, 128, 96, 64, 48} {
		for _, warpgroups := range []int64{2, 1} {
			for _, cluster := range [][2]int64{{2, 1}, {1, 1}, {1, 2}, {1, 3}, {1, 4}} {
				t := tiling{warpgroups, n, ops.CeilDiv(n, widestChunk), cluster[0], cluster[1], 1}
				if !j.fits(gpu, t) || (t.clusterK > 1 && n > 160) || (t.clusterM > 1 && j.a.rows <= t.m()) {
					continue
				}
				if cycles := j.cycles(gpu, t); cycles < least {
					best, least = t, cycles
				}
			}
		}
	}
	return best
}

// isSkinny reports whether b has few rows. Without fragments of a, the registers of two blocks on an SM hold twice as many.
func (j job) isSkinny() bool {
	return j.b.rows <= skinnyRows<<ops.Bit(j.swapped && !j.packed())
}

// skinny aims at about a block for each SM, small enough that the next kernel's can start beside it.
func (j job) skinny(gpu *driver.Properties) tiling {
	t := tiling{warpgroups: 1, n: max(ops.PowerOfTwo(j.b.rows), 8), chunks: 1, clusterM: 1, clusterK: 1, blocksPerSM: 3}
	if slabs := ops.CeilDiv(j.a.rows, 64); j.gated || (2*slabs > 3*gpu.SMs && slabs <= 4*gpu.SMs) {
		t.warpgroups, t.blocksPerSM = 2, 2
	}
	tiles := ops.CeilDiv(j.a.rows, t.m())
	t.clusterK = max(min((gpu.SMs+tiles*2/3)/tiles, j.kTiles()/4, gpu.Cluster), 1)
	return t
}

// What an H100 takes or moves, in and by cycles of an SM.
const (
	promotionLatency = 150      // from a chunk's last wgmma to the next one's first, beside the arithmetic
	chunkCycles      = 128      // what reading a from shared memory costs in power, and twice that for each further chunk
	sharedBytes      = 128      // of one SM
	l2Bytes, smBytes = 5000, 56 // that L2 gives to all SMs, and to one
	memoryBytes      = 1750
	tileLatency      = 600
	storeCycles      = 5  // for 64 results
	reductionCycles  = 15 // likewise
	reductionLatency = 900
	multicastLatency = 350
	unhiddenByMemory = 0.1 // the part of the SMs' time that counts where memory is the limit
)

// cycles estimates a tiling's time.
func (j job) cycles(gpu *driver.Properties, t tiling) float64 {
	clusters, room := ops.CeilDiv(j.a.rows, t.m()*t.clusterM)*ops.CeilDiv(j.b.rows, t.n), ops.MaxActiveClusters(gpu, t.cluster())
	operations := 1 + 2*ops.Bit(j.b.scaling(t.blockColumns()) == rowwise) // to promote a sum
	loaded, stage := (t.m()+t.n/t.clusterM)*blockSide, (t.m()+t.n)*blockSide
	kTile := max(
		t.warpgroups*2*t.n, // on the tensor cores
		2*t.n+operations*t.n/2+t.chunks*promotionLatency,
		(stage+t.m()*blockSide+t.warpgroups*t.n*blockSide)/sharedBytes,
		loaded/smBytes, loaded*min(clusters, room)*t.cluster()/l2Bytes)
	if !j.packed() {
		kTile += (2*t.chunks - 1) * chunkCycles
	}
	tile := ops.CeilDiv(j.kTiles(), t.clusterK)*kTile + tileLatency + storeCycles*t.warpgroups*t.n
	if t.clusterK > 1 {
		tile += reductionLatency + reductionCycles*t.warpgroups*t.n
	}
	own := float64(ops.CeilDiv(clusters, room))*float64(tile) + float64(multicastLatency*(t.clusterM-1))
	return max(own, float64(j.a.rows+j.b.rows)*float64(j.k())/memoryBytes) + unhiddenByMemory*own
}
