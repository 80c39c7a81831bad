package matmul

import (
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file chooses a tile and a split of k together, for the kernels that keep float32's or float64's accuracy. Their
// arithmetic is slow enough that a second launch pays whenever tiles are too few to fill the GPU.

// blocking is a tile, with what the estimate needs to know of it.
type blocking struct {
	registerTiling          // on tensor cores, only m and n
	warps, resident int64   // that multiply in a block, and the blocks that fit an SM
	chain           int64   // on tensor cores, the terms between promotions
	speed           float64 // multiply-adds in a nanosecond of one SM. Those in float64 are an H200's, and the others estimates.
}

// The tiles of each kernel, best first.
var (
	registerBlockings = []blocking{
		{registerTiling{128, 256, 8, 16}, 8, 1, 0, 195},
		{registerTiling{128, 128, 8, 8}, 8, 2, 0, 187},
		{registerTiling{64, 128, 8, 8}, 4, 3, 0, 165},
		{registerTiling{128, 64, 8, 8}, 4, 3, 0, 165},
		{registerTiling{64, 64, 4, 4}, 8, 2, 0, 117},
		{registerTiling{32, 128, 4, 8}, 4, 3, 0, 120},
		{registerTiling{128, 32, 8, 4}, 4, 3, 0, 120},
		{registerTiling{32, 32, 4, 4}, 2, 8, 0, 88},
		{registerTiling{16, 128, 4, 4}, 4, 4, 0, 82},
	}
	float64Blockings = []blocking{
		{registerTiling{m: 64, n: 128}, 4, 2, 1 << 14, 225},
		{registerTiling{m: 128, n: 128}, 8, 1, 1 << 14, 220},
		{registerTiling{m: 64, n: 64}, 4, 3, 256, 205},
		{registerTiling{m: 32, n: 64}, 4, 4, 256, 185},
		{registerTiling{m: 64, n: 32}, 4, 4, 256, 185},
	}
	widenedBlockings = []blocking{
		{registerTiling{m: 64, n: 64}, 4, 3, 1 << 30, 225},
		{registerTiling{m: 32, n: 64}, 4, 4, 1 << 30, 220},
		{registerTiling{m: 64, n: 32}, 4, 4, 1 << 30, 215},
	}
	splitMmaBlockings = []blocking{
		{registerTiling{m: 128, n: 128}, 8, 1, 1024, 250},
		{registerTiling{m: 64, n: 64}, 4, 3, 1024, 210},
		{registerTiling{m: 32, n: 64}, 4, 4, 1024, 160},
		{registerTiling{m: 64, n: 32}, 4, 4, 1024, 160},
	}
	splitWgmmaBlockings = []blocking{
		{registerTiling{m: 128, n: 128}, 8, 1, 4096, 460},
		{registerTiling{m: 128, n: 64}, 8, 1, 4096, 370},
	}
)

// chooseBlocking returns the tile and the splits, given the splits that the variant would otherwise take. The tile is nil if
// the variant chooses its own.
func (j job) chooseBlocking(gpu *driver.Properties, variant ops.Variant, splits int64) (*blocking, int64) {
	var tiles []blocking
	switch {
	case variant == registerTiled:
		return j.betterRegisterBlocking(gpu, splits)
	case variant == wgmma && j.tf32x3:
		tiles = splitWgmmaBlockings
	case variant == mma && j.tf32x3:
		tiles = splitMmaBlockings
	case variant == mma && j.a.Type == tensor.Float64:
		tiles = float64Blockings
	case variant == mma && j.exactFloat32():
		tiles = widenedBlockings
	default:
		return nil, splits
	}
	best, splits, _ := j.fastestBlocking(gpu, variant, tiles)
	if j.a.Type == tensor.Float64 && splits == 1 && j.scheduler(64, 64, 1).Count() >= gpu.SMs {
		whole := *best // cuBLAS would not split k either
		whole.chain = max(whole.chain, 4096)
		return &whole, 1
	}
	return best, splits
}

// hasLongTiles reports whether a tile takes some microseconds. Dependent launch would then cost more than it gains, since blocks
// crowd onto the SMs that have room first.
func (j job) hasLongTiles(tileM, tileN int64) bool { return j.k() >= (1<<20)/(tileM*tileN) }

// betterRegisterBlocking departs from the fitted choice among the square tiles only for a clear gain.
func (j job) betterRegisterBlocking(gpu *driver.Properties, splits int64) (*blocking, int64) {
	const clearly = 0.85
	split := j
	if splits > 1 {
		split.out.Shape = append(tensor.Shape{splits}, j.out.Shape...)
	}
	fitted, _ := split.chooseRegisterTiling(gpu)
	var tiles []blocking
	var toBeat float64
	for _, t := range registerBlockings {
		if t.registerTiling == fitted {
			toBeat = clearly * j.estimate(gpu, registerTiled, &t, splits)
		}
		// Doubles, and loads that pass through registers, leave a block of few threads no room for many accumulators.
		roomy := j.a.Type == tensor.Float32 && gpu.Arch >= 80 && j.im2col == nil
		if roomy || t.m*t.n <= 64*64 || t.m == t.n {
			t.resident = max(t.resident-t.resident/3*ops.Bit(!roomy), 1)
			tiles = append(tiles, t)
		}
	}
	if best, better, time := j.fastestBlocking(gpu, registerTiled, tiles); time < toBeat {
		return best, better
	}
	return nil, splits
}

// fastestBlocking tries each tile whole, and with the splits that give each SM one block, two and so on.
func (j job) fastestBlocking(gpu *driver.Properties, variant ops.Variant, tiles []blocking) (best *blocking, splits int64, time float64) {
	const shortestSplit = 128
	time = math.Inf(1)
	for i := range tiles {
		t := &tiles[i]
		count := j.scheduler(t.m, t.n, 1).Count()
		for perSM := range int64(9) {
			parts := max(min(perSM*gpu.SMs/count, j.k()/shortestSplit, maxSplitK), 1)
			if estimate := j.estimate(gpu, variant, t, parts); estimate < time && (parts == 1 || j.im2col == nil) {
				best, splits, time = t, parts, estimate
			}
		}
	}
	return best, splits, time
}

// estimate returns the nanoseconds of the busiest SM, and of split-K's further launches.
func (j job) estimate(gpu *driver.Properties, variant ops.Variant, t *blocking, splits int64) float64 {
	const (
		launch     = 2500
		bytesPerNs = 22  // one SM's share of memory's
		latency    = 350 // for 128 bytes of k, with two such stages in flight
		overhead   = 48  // a tile's start and epilogue, as terms
	)
	length, tiles := j.k(), j.scheduler(t.m, t.n, 1).Count()
	if splits > 1 {
		length = splitLength(variant, j.k(), splits)
		splits = (j.k() + (length-1)*ops.Bit(takesRaggedK(variant))) / length
	}
	launchOf := func(blocks, length int64) float64 {
		perSM := ops.CeilDiv(blocks, gpu.SMs)
		warps := float64(min(perSM, t.resident) * t.warps)
		occupied := min(0.2*warps, 0.6+0.05*warps, 1) // an SM has four schedulers, and each needs a second warp to hide latency
		if variant == mma {
			occupied = min(0.17*warps, 0.8+0.017*warps, 1)
		}
		return ops.SmoothMax(float64(perSM)*float64(t.m*t.n)*float64(length+overhead)/t.speed/occupied,
			float64(ops.CeilDiv(perSM, t.resident))*float64(length*j.size())/swizzleBytes*latency)
	}
	time := launchOf(tiles*splits, length)
	if splits > 1 {
		time += launch + 2*float64(splits)*float64(j.out.Count()*j.a.Type.Compute().Size())/float64(bytesPerNs*gpu.SMs)
	}
	if rest := j.k() - splits*length; rest > 0 {
		time += launch + launchOf(tiles, rest)
	}
	return time
}
