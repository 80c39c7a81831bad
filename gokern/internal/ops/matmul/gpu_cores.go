package matmul

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file plans the tiled kernels of the CUDA cores.

const maxFewRows, fewRowsThreads = 8, 256

// waveEfficiency returns the part of the GPU's time that tile and wave quantisation leave for useful work.
func (j job) waveEfficiency(gpu *driver.Properties, tileM, tileN int64) float64 {
	o := j.scheduler(tileM, tileN, 1)
	return float64(o.Matrices*j.m()*j.n()) / float64(ops.CeilDiv(o.Count(), gpu.SMs)*gpu.SMs) / float64(tileM*tileN)
}

// registerTiling is the shape of kernels/matmul/register_tiled.cuh for a call.
type registerTiling struct{ m, n, threadM, threadN int64 }

func (t registerTiling) Knobs() map[string]int64 {
	return map[string]int64{"tile_m": t.m, "tile_n": t.n, "thread_m": t.threadM, "thread_n": t.threadN}
}

// registerTiledCosts are the speeds of the smaller tiles on a full GPU, if that of 128 by 256 is 1.
type registerTiledCosts struct{ Speed64x64, Speed128x128 float64 }

func (j job) chooseRegisterTiling(gpu *driver.Properties) (registerTiling, *ops.Ranking) {
	tilings := []registerTiling{{64, 64, 4, 4}, {128, 128, 8, 8}, {128, 256, 8, 16}}
	if j.a.Type != tensor.Float32 || gpu.Arch < 80 || j.im2col != nil {
		tilings = tilings[:2] // doubles, and loads that pass through registers, leave no room for more accumulators
	}
	return ops.Choose(gpu, registerTiledCostsByArch, ops.RelativeSpeed, slices.Values(tilings), func(c *registerTiledCosts, t registerTiling) float64 {
		return []float64{c.Speed64x64, c.Speed128x128, 1}[slices.Index(tilings, t)] * j.waveEfficiency(gpu, t.m, t.n)
	})
}

func (j job) planRegisterTiled(b *ops.Builder) error {
	t, ranking := j.chooseRegisterTiling(b.GPU)
	if j.blocking != nil {
		t, ranking = j.blocking.registerTiling, nil
	}
	compute := j.a.Type.Compute()
	t.m, t.n = b.Knob("tile_m", t.m, 16, 256), b.Knob("tile_n", t.n, 32, 256)
	t.threadM, t.threadN = b.Knob("thread_m", t.threadM, 4, 16), b.Knob("thread_n", t.threadN, 4, 16)
	tileK, stages := b.Knob("tile_k", 16-8*ops.Bit(t.threadM*t.threadN > 64 || compute == tensor.Float64), 8, 32), b.Knob("stages", 3, 1, 6)

	vector, threads := ops.Alignment/compute.Size(), t.m/t.threadM*(t.n/t.threadN)
	shared := stages * tileK * (t.m + t.n + 2*vector) * compute.Size()
	if t.m%(4*t.threadM) != 0 || t.n%(8*t.threadN) != 0 || !slices.Contains([]int64{64, 128, 256}, threads) ||
		t.m%(threads/8) != 0 || t.n%(threads/8) != 0 || stages < 2 ||
		shared > b.GPU.SharedPerBlock {
		return b.Refuse("needs a tile of 64, 128 or 256 threads, in warps of 4 by 8, and 2 or more stages that fit shared memory")
	}
	vectorized := func(v ops.View, tile int64) bool {
		return b.GPU.Arch >= 80 && compute == v.Type && ops.InVectors(transpose(v), vector) && threads*vector%tile == 0 &&
			tileK%(threads*vector/tile) == 0
	}
	light := j.a.Type == tensor.Float32 && b.GPU.Arch == 90 && j.activation == "" && !present(j.residual) && j.im2col == nil
	blocksPerSM := 256 / threads * (1 + ops.Bit(t.threadM*t.threadN*compute.Size() <= 128 || (t.threadM*t.threadN == 64 && light)))
	if j.blocking != nil && threads < 256 {
		blocksPerSM = j.blocking.resident
	}
	blocksPerSM = b.Knob("blocks_per_sm", blocksPerSM, 1, 8)
	kernel := j.kernel(registerTiled, "MatmulRegisterTiled", vector, ops.Config{
		"TileM": t.m, "TileN": t.n, "TileK": tileK, "ThreadM": t.threadM, "ThreadN": t.threadN, "Stages": stages, "Ragged": j.lastK > 0,
		"VectorizedA": j.im2col == nil && vectorized(j.a, t.m), "VectorizedB": vectorized(j.b, t.n), "BlocksPerSM": blocksPerSM,
		"PromotionInterval": b.PromotionInterval(j.k(), tileK, j.cudaCoreChain(j.registerTiledChain(b.GPU, t.m, t.n))),
	})
	kernel.Ranking, kernel.NoPDL = ranking, j.hasLongTiles(t.m, t.n)
	j.launchTiles(b, kernel, j.scheduler(t.m, t.n, 8), threads, shared)
	return nil
}

// registerTiledChain returns how many terms an accumulator may take for the error to stay within twice cuBLAS's. That splits
// k finely unless its tiles fill the GPU. Small tiles promote in registers, at little cost.
func (j job) registerTiledChain(gpu *driver.Properties, tileM, tileN int64) int64 {
	switch waves := ops.CeilDiv(j.scheduler(128, 256, 1).Count(), gpu.SMs); {
	case j.blocking != nil && j.blocking.threadM*j.blocking.threadN > 16:
		return 256
	case tileM*tileN <= 64*64:
		return 64 << (ops.Bit(j.k() >= 512) + ops.Bit(j.k() >= 4096 && j.a.Type != tensor.Float64))
	case waves < 4 && j.waveEfficiency(gpu, tileM, tileN) < 0.9:
		return 256
	case j.k() > 4096*min(waves, 4):
		return 1024
	}
	return max(j.k(), 1)
}

// cudaCoreChain returns how many terms an accumulator on the CUDA cores may take: those given, unless its result will be
// rounded to fewer bits.
func (j job) cudaCoreChain(exact int64) int64 {
	if j.size() == 2 {
		return ops.MaxChain(j.a.Type)
	}
	return exact
}

func (j job) withFewRows() job {
	if j.n() < j.m() {
		return j.transposed()
	}
	return j
}

// fewRowsTiling returns the Groups, Columns, KVector and KMajor of kernels/matmul/few_rows.cuh.
func (j job) fewRowsTiling() (groups, columnsEach, kVector int64, isKMajor bool) {
	const threads = fewRowsThreads
	vector := ops.Alignment / j.size()
	groups, columnsEach, kVector, isKMajor = ops.WarpSize, 1, 1, j.n() == 1 || j.k() == 0 || packedMajor(j.b) == kMajor
	if isKMajor {
		if j.k()%vector == 0 && j.lastK%vector == 0 && ops.InVectors(j.a, vector) && ops.InVectors(j.b, vector) {
			kVector = vector
		}
		groups, columnsEach = threads/min(max(ops.PowerOfTwo(ops.CeilDiv(j.k()+1, 8*kVector)), 8), threads), 4
	} else if j.n()%vector == 0 && ops.InVectors(transpose(j.b), vector) {
		groups, columnsEach = 8, vector
	}
	return groups, columnsEach, kVector, isKMajor
}

func (j job) planFewRows(b *ops.Builder) {
	groups, columnsEach, kVector, isKMajor := j.fewRowsTiling()
	kernel := j.kernel(fewRows, "MatmulFewRows", 1, ops.Config{
		"Rows": ops.PowerOfTwo(j.m()), "Groups": groups, "Columns": columnsEach, "KVector": kVector, "KMajor": isKMajor, "Ragged": j.lastK > 0,
		"PromotionInterval": b.PromotionInterval(ops.CeilDiv(j.k()*groups, fewRowsThreads), kVector, j.cudaCoreChain(32)),
	})
	j.launchTiles(b, kernel, j.scheduler(maxFewRows, groups*columnsEach, 1), fewRowsThreads, 0)
}
