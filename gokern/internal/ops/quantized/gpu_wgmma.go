package quantized

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// tiling is the shape of kernels/quantized/wgmma.cuh for a call.
type tiling struct {
	warpgroups, slabs, tokens int64 // warpgroups of a tile, and what each holds
	steps                     int64 // of a stage
	kSlices, clusterK         int64 // split-K in a block, and in a cluster
	blocksPerSM               int64
}

func (t tiling) Knobs() map[string]int64 {
	return map[string]int64{
		"warpgroups": t.warpgroups, "slabs": t.slabs, "tokens": t.tokens, "steps": t.steps, "k_slices": t.kSlices, "cluster_k": t.clusterK,
	}
}

func (t tiling) threads() int64 {
	consumers := t.warpgroups * t.kSlices
	if consumers > 1 && t.slabs*t.tokens > 128+64*ops.Bit(consumers == 2) {
		return 128*consumers + 128
	}
	return 128*consumers + 32
}

// kTiles returns how many stages k fills.
func (j job) kTiles(t tiling) int64 { return ops.CeilDiv(j.w.k, t.steps*stepColumns) }

// stagedSlabs returns how many slabs a tile loads. Those of a gate and of up come in pairs.
func (j job) stagedSlabs(t tiling) int64 {
	return ops.RoundUp(t.warpgroups*t.slabs, 1+ops.Bit(j.joined.Gated))
}

func (j job) stageBytes(t tiling) int64 { return j.w.stageBytes(j.stagedSlabs(t), t.tokens, t.steps) }

// maxStages returns how many stages fit shared memory. The driver reserves 1 KiB for each block.
func (j job) maxStages(gpu *driver.Properties, t tiling) int64 {
	room := (gpu.SharedPerBlock+1024)/t.blocksPerSM - 3*1024
	return min(room/j.stageBytes(t), 16) / t.kSlices * t.kSlices
}

// fits reports whether the kernel can be built with a tiling and so many stages.
func (j job) fits(gpu *driver.Properties, t tiling, stages int64) bool {
	consumers, parts := t.warpgroups*t.kSlices, t.kSlices*t.clusterK
	if consumers > 4 || t.clusterK > gpu.Cluster || t.steps == 3 || t.steps > j.w.maxSteps() || (t.tokens != 8 && t.tokens%16 != 0) {
		return false
	}
	pipeline := stages * j.stageBytes(t)
	return t.steps*t.slabs%2 == 0 && parts <= j.kTiles(t) && stages%t.kSlices == 0 && stages >= 2*t.kSlices && stages <= j.maxStages(gpu, t) &&
		t.slabs*t.tokens <= []int64{1: 320, 2: 320, 3: 192, 4: 64}[consumers] &&
		(t.blocksPerSM == 1 || (t.threads()%128 != 0 && t.blocksPerSM*consumers*(t.slabs*t.tokens+80) <= 1024)) &&
		(parts == 1 || ops.SplitKBytes(consumers, t.slabs*t.tokens, t.clusterK) <= pipeline)
}

func (j job) planWgmma(b *ops.Builder) error {
	t, ranking := j.chooseTiling(b.GPU)
	t.warpgroups, t.slabs, t.tokens = b.Knob("warpgroups", t.warpgroups, 1, 4), b.Knob("slabs", t.slabs, 1, 4), b.Knob("tokens", t.tokens, 8, 256)
	t.steps, t.kSlices, t.clusterK = b.Knob("steps", t.steps, 1, 4), b.Knob("k_slices", t.kSlices, 1, 4), b.Knob("cluster_k", t.clusterK, 1, 8)
	t.blocksPerSM = b.Knob("blocks_per_sm", t.blocksPerSM, 1, 4)
	// With more than about 100 KiB of codes in flight, the first stages arrive later and nothing arrives sooner.
	codes := t.warpgroups * t.slabs * t.steps * j.w.stepBytes()
	stages := b.Knob("stages", min(j.maxStages(b.GPU, t), max(100<<10/codes/t.kSlices, 2, 4/t.kSlices)*t.kSlices), 1, 16)
	if !j.fits(b.GPU, t, stages) {
		return b.Refuse("has no kernel for this input with %d stages and the tiling %+v", stages, t)
	}
	tiles := j.tiles(t.tokens, t.warpgroups*t.slabs)
	if tiles.Count() > ops.MaxCoordinate {
		return b.Refuse("needs %d tiles for this input, and has at most %d", tiles.Count(), ops.MaxCoordinate)
	}
	g := ops.Grid(tiles.Count()*t.clusterK, 1, t.threads())
	if t.kSlices*t.clusterK == 1 {
		g.Grid[0] = min(g.Grid[0], b.GPU.SMs*t.blocksPerSM)
	}
	// The next kernel's blocks must find no room beside these, or under PDL they would crowd onto the SMs that are idle.
	g.Shared = max(stages*j.stageBytes(t)+2*1024, b.GPU.SharedForAtMost(t.blocksPerSM))
	g.Cluster = t.clusterK * ops.Bit(t.clusterK > 1)
	prefetchStages := b.Knob("prefetch_stages", 1+ops.CeilDiv(48<<10, codes)*ops.Bit(t.tokens <= fewTokens), 1, 1024) - 1

	maps := new(ops.Params).TensorMap("whole", ops.TensorMapOf(j.x, stepColumns, t.tokens*ops.Bit(j.m() >= t.tokens))).
		TensorMap("edge", ops.TensorMapOf(j.x, stepColumns, j.m()%t.tokens))
	j.x = ops.WithMapStrides(j.x)
	kernel := j.kernel(wgmma, "QuantizedWgmma", ops.Config{
		"Warpgroups": t.warpgroups, "Slabs": t.slabs, "Tokens": t.tokens, "Steps": t.steps, "Stages": stages,
		"KSlices": t.kSlices, "ClusterK": t.clusterK, "BlocksPerSM": t.blocksPerSM, "PromotionInterval": j.promotionInterval(b, t.steps, t.kSlices*t.clusterK),
		"GroupSize": j.w.stagedGroup(t.steps), "RaggedK": j.w.k%(t.steps*stepColumns) != 0,
	})
	params := j.params(tiles)
	if kernel.Ranking = ranking; j.joined.Layers != nil {
		j.addLayers(&kernel, params)
	} else if j.leavesSums() {
		kernel.Design = "QuantizedSumsWgmma"
	}
	b.Launch(kernel, g, new(ops.Params).Struct("x", maps).Struct("job", params).Int("prefetch_stages", prefetchStages))
	return nil
}
