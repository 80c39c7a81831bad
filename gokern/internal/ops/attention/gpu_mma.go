package attention

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// warpTiling is the shape of kernels/attention/mma.cuh for a call.
type warpTiling struct{ warpsM, warpsN, keysPerWarp, stages int64 }

// warpsV returns how many warps share the columns of the result.
func (j job) warpsV() int64 { return chunksOf(j.valueDim()) }

const mostWarps = 8

func (j job) warps(t warpTiling) int64 { return t.warpsM * t.warpsN * j.warpsV() }

func (j job) warpSharedBytes(t warpTiling) int64 {
	headDim, headDimV := j.padded()
	keys := t.keysPerWarp * t.warpsN
	pipeline := t.stages * (storedTileBytes(j.k.Type, keys, headDim) + storedTileBytes(j.k.Type, keys, headDimV))
	if j.paged() {
		pipeline += 2 * 4 * ops.RoundUp(keys, 32*j.warps(t)) // the ring of pages
	}
	return max(storedTileBytes(j.q.Type, 16*t.warpsM, headDim)+pipeline, 16*t.warpsM*t.warpsN*(headDimV+8)*4)
}

// clusterMergeBytes returns the shared memory in which a cluster merges: a block's own partial results, and those that it is
// sent.
func (j job) clusterMergeBytes(t warpTiling) int64 {
	_, headDimV := j.padded()
	return (16*t.warpsM*(t.warpsN+1) + ops.MaxCluster) * (headDimV + 8) * 4
}

func (j job) chooseWarps(gpu *driver.Properties, variant ops.Variant) warpTiling {
	headDim, headDimV := j.padded()
	t := warpTiling{warpsM: 4, warpsN: 1, keysPerWarp: 64, stages: 2}
	if variant == decode {
		t.warpsM = min(ops.PowerOfTwo(ops.CeilDiv(j.rows(), 16)), 4)
		t.warpsN, t.keysPerWarp, t.stages = 4/t.warpsM, 16*t.warpsM, 3
		if (headDim+headDimV)*j.k.Type.Size() <= 256 && t.warpsM < 4 && j.visibleKeys() > 1024 {
			t.keysPerWarp *= 2 // to keep as many bytes in flight
		}
	}
	if headDimV > 128 || ((present(j.mask) || j.drops()) && headDim > 64) {
		t.keysPerWarp = min(t.keysPerWarp, 32)
	}
	if j.precision == ops.TF32x3 { // whose tensor cores must not sum more in a row
		t.keysPerWarp = min(t.keysPerWarp, 32>>ops.Bit(headDimV > 128))
	}
	return j.fitted(gpu, t)
}

// fitted shrinks a tiling until a block can hold it.
func (j job) fitted(gpu *driver.Properties, t warpTiling) warpTiling {
	for j.warps(t) > mostWarps {
		t = t.withFewerWarps()
	}
	if j.warpSharedBytes(t) > gpu.SharedPerBlock {
		t.stages = 2
	}
	for j.warpSharedBytes(t) > gpu.SharedPerBlock && t.keysPerWarp*t.warpsN*t.warpsM > 16 {
		if t.warpsN == 1 && t.keysPerWarp > 16 {
			t.keysPerWarp /= 2
		} else {
			t = t.withFewerWarps()
		}
	}
	return t
}

func (t warpTiling) withFewerWarps() warpTiling {
	if t.warpsN > 1 {
		t.warpsN /= 2
	} else {
		t.warpsM /= 2
	}
	return t
}

// forShortSequences shrinks a tile to the keys of many short sequences. Each is mostly latency, which only more blocks on an SM hide.
func (j job) forShortSequences(gpu *driver.Properties, t warpTiling) warpTiling {
	keys := ops.PowerOfTwo(max(j.visibleKeys(), 16))
	if keys <= 64 && j.batch()*j.kvHeads() > 4*gpu.SMs {
		t.stages, t.keysPerWarp = 2, min(t.keysPerWarp, keys)
		t.warpsN = min(t.warpsN, keys/t.keysPerWarp)
	}
	return t
}

// canCluster reports whether so many splits can be merged in a cluster.
func canCluster(gpu *driver.Properties, splits int64) bool {
	return splits > 1 && splits <= gpu.Cluster && gpu.Arch == 90
}

// prefersCluster reports whether they are better merged there. Clusters are spread unevenly once they fill the GPU.
func prefersCluster(gpu *driver.Properties, workTiles, splits int64) bool {
	return canCluster(gpu, splits) && 4*workTiles*splits <= 3*gpu.SMs
}

// evenAndMemoryBound reports whether work tiles take equal times, set by memory and not by the tensor cores.
func (j job) evenAndMemoryBound(t warpTiling) bool {
	return t.warpsM <= 2 && (!present(j.lengths) || j.batch() == 1)
}

// Waves of blocks between which the last is so short that splitting the keys pays, even with two blocks to an SM.
var raggedWaves = [][2]float64{{1.15, 1.45}, {2, 2.3}}

// fillsGPU reports whether work tiles fill the GPU without a split. Two blocks on an SM share its bandwidth, so a partial
// last wave costs little unless it is nearly empty.
func (j job) fillsGPU(gpu *driver.Properties, t warpTiling, workTiles int64) bool {
	waves := float64(workTiles) / float64(gpu.SMs)
	ragged := slices.ContainsFunc(raggedWaves, func(r [2]float64) bool { return waves > r[0] && waves < r[1] })
	return j.evenAndMemoryBound(t) && 2*j.warpSharedBytes(t) <= gpu.SharedPerBlock && waves > 1 && !ragged
}

// kvSplits is over how many blocks the keys of a work tile are split, as in Flash-Decoding.
type kvSplits int64

func (s kvSplits) Knobs() map[string]int64 { return map[string]int64{"kv_splits": int64(s)} }

// decodeCosts are the coefficients by which numbers of splits are ranked. Time is counted in the bytes that DRAM delivers
// meanwhile.
type decodeCosts struct {
	Prologue     float64 // of a block, for each 16 rows
	ClusterMerge float64
	KernelMerge  float64
	IdleSMs      float64 // the part of the time that is added if they all are
}

func (j job) chooseSplits(gpu *driver.Properties, t warpTiling, workTiles int64) (kvSplits, *ops.Ranking) {
	if j.fillsGPU(gpu, t, workTiles) {
		return 1, nil
	}
	if j.fastest(gpu) != decode && workTiles > 2*gpu.SMs {
		return 1, nil // many queries fill the GPU, and their partial results would take many times the result's memory
	}
	// DRAM shares its bandwidth evenly among the SMs that are still busy, and half of them can saturate it. It takes more blocks
	// to fill the tensor cores, or to even out lengths that may differ.
	wave, saturating, most := gpu.SMs, gpu.SMs/2, int64(ops.MaxCluster)
	if !j.evenAndMemoryBound(t) {
		wave, saturating = 2*gpu.SMs, 2*gpu.SMs
	} else if workTiles > wave {
		most = 3
	}
	most = min(ops.CeilDiv(j.visibleKeys(), 64), max(wave/workTiles, most))
	candidates := func(yield func(kvSplits) bool) {
		for s := kvSplits(1); int64(s) <= most && yield(s); {
			s++
		}
	}
	return ops.Choose(gpu, decodeCostsByArch, ops.RelativeTime, candidates, func(c *decodeCosts, s kvSplits) float64 {
		splits := int64(s)
		blocks, bytes := workTiles*splits, float64(ops.CeilDiv(j.visibleKeys(), splits)*(j.dim()+j.valueDim())*j.k.Type.Size())+c.Prologue*float64(t.warpsM)
		last := (blocks-1)%wave + 1
		cost := bytes * float64(blocks-last+max(last, saturating)) * (1 + c.IdleSMs*float64(max(wave-blocks, 0))/float64(wave))
		if prefersCluster(gpu, workTiles, splits) {
			return cost + c.ClusterMerge
		}
		return cost + c.KernelMerge*float64(ops.Bit(splits > 1))
	})
}

// withKnobs returns the tiling as the caller has set it, its stages aside.
func (t warpTiling) withKnobs(b *ops.Builder) warpTiling {
	t.warpsM, t.warpsN = b.Knob("warps_m", t.warpsM, 1, 8), b.Knob("warps_n", t.warpsN, 1, 8)
	t.keysPerWarp = b.Knob("keys_per_warp", t.keysPerWarp, 16, 128)
	return t
}

// settleStages does the same for those, and then refuses a tiling that cannot run.
func (j job) settleStages(b *ops.Builder, t *warpTiling) error {
	t.stages = b.Knob("stages", t.stages, 1, 8)
	if t.stages < 2 || j.warps(*t) > mostWarps || j.warpSharedBytes(*t) > b.GPU.SharedPerBlock {
		return b.Refuse("needs at most 8 warps, and 2 or more stages that fit shared memory, but the tiling is %+v", *t)
	}
	return nil
}

// warpConfig returns the arguments of kernels/attention/mma.cuh, for blocks that take at most so many keys.
func (j job) warpConfig(b *ops.Builder, t warpTiling, keys int64, readOnce bool) ops.Config {
	headDim, headDimV := j.padded()
	chain := ops.MaxChain(j.out.Type)
	if j.precision == ops.TF32x3 {
		chain = float32Chain
	}
	return ops.Config{
		"WarpsV": j.warpsV(), "HeadDim": headDim, "HeadDimV": headDimV, "WarpsM": t.warpsM, "WarpsN": t.warpsN, "KeysPerWarp": t.keysPerWarp, "Stages": t.stages,
		"ReadOnce": b.Switch("evict_first", readOnce), "PairedMask": j.pairedMask(), "PromotionInterval": b.PromotionInterval(ops.CeilDiv(keys, t.warpsN), t.keysPerWarp, chain),
	}
}

func (j job) planMma(b *ops.Builder, variant ops.Variant) error {
	t := j.forShortSequences(b.GPU, j.chooseWarps(b.GPU, variant)).withKnobs(b)
	tiles, splits, clusterMerge, blocksPerSM := ops.CeilDiv(j.rows(), 16*t.warpsM), int64(1), false, int64(16)
	workTiles := j.batch() * j.kvHeads() * tiles
	if variant == decode && j.fillsGPU(b.GPU, t, workTiles) && workTiles <= 2*b.GPU.SMs {
		t.stages, blocksPerSM = 2, 2 // all run in one wave, and a shallower pipeline keeps an SM with one block from starving one with two
	}
	if err := j.settleStages(b, &t); err != nil {
		return err
	}
	var ranking *ops.Ranking
	if variant == decode {
		var chosen kvSplits
		chosen, ranking = j.chooseSplits(b.GPU, t, workTiles)
		splits = b.Knob("kv_splits", int64(chosen), 1, 1024)
		possible := canCluster(b.GPU, splits) && j.clusterMergeBytes(t) <= b.GPU.SharedPerBlock
		if clusterMerge = b.Switch("cluster_merge", possible && prefersCluster(b.GPU, workTiles, splits)); clusterMerge && !possible {
			return b.Refuse("needs Hopper, from 2 to %d splits and room for their partial results, for cluster_merge", b.GPU.Cluster)
		}
	}
	prefetchKeys := b.Knob("prefetch_keys", 1+64*ops.Bit(variant == decode), 1, 1024) - 1
	_, headDimV := j.padded()
	g, partials := ops.Grid(workTiles*splits, 1, 32*j.warps(t)), j.out
	g.Shared, g.Cluster = max(j.warpSharedBytes(t), j.clusterMergeBytes(t)*ops.Bit(clusterMerge)), splits*ops.Bit(clusterMerge)
	g.Shared = max(g.Shared, b.GPU.SharedForAtMost(b.Knob("blocks_per_sm", blocksPerSM, 1, 16)))
	merged := splits > 1 && !clusterMerge
	if merged {
		partials = b.Scratch(tensor.Dense(tensor.Float32, tensor.Shape{j.batch() * j.kvHeads() * j.rows(), splits, headDimV + 8}, nil))
	}
	kernel := j.kernel(variant, "mma", "AttentionMma", j.warpConfig(b, t, ops.CeilDiv(j.visibleKeys(), splits), false))
	kernel.Ranking = ranking
	b.Launch(kernel, g, new(ops.Params).Struct("job", j.params()).Int("rows", j.rows()).Bool("cluster_merge", clusterMerge).Int("prefetch_keys", prefetchKeys).
		Divisor("splits", splits).Divisor("tiles", tiles).Address("partials", partials))
	if merged {
		return j.planMerge(b, partials)
	}
	return nil
}

func (j job) planMerge(b *ops.Builder, partials ops.View) error {
	vectors := ops.CeilDiv(j.valueDim(), 4)
	items := partials.Shape[0] * vectors
	if items > ops.MaxCoordinate {
		return b.Refuse("cannot split the keys of so large a result")
	}
	b.Launch(j.kernel("merge", "merge", "AttentionMerge", nil), ops.Grid(items, 16, 128),
		new(ops.Params).Struct("job", j.params()).Int("items", items).Int("splits", partials.Shape[1]).Int("pitch", partials.Shape[2]).
			Divisor("vectors", vectors).Divisor("rows", j.rows()).Address("partials", partials))
	return nil
}
