package attention

import (
	"slices"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// wgmmaTiling is the shape of kernels/attention/wgmma.cuh for a call.
type wgmmaTiling struct {
	warpgroups, tileN               int64
	qInRegs                         bool
	stages, qStages, epilogueStages int64
}

func (j job) workTiles(warpgroups int64) int64 {
	return j.batch() * j.heads() * ops.CeilDiv(j.queries(), 64*warpgroups) * chunksOf(j.valueDim())
}

// chunkSizes returns the padded head sizes of one work tile.
func (j job) chunkSizes() (headDim, headDimV int64) {
	headDim, headDimV = j.padded()
	return headDim, headDimV / chunksOf(j.valueDim())
}

// registers returns how many a thread needs for its fragments.
func (j job) registers(t wgmmaTiling) int64 {
	headDim, headDimV := j.chunkSizes()
	count := (headDimV+t.tileN)/2 + (t.tileN+headDim*ops.Bit(t.qInRegs))/4 + 16*ops.Bit(j.capped())
	switch {
	case !present(j.mask):
		return count
	case j.pairedMask() && j.mask.Type.Size() <= 2:
		return count + t.tileN/4
	}
	return count + t.tileN*3/4
}

func (t wgmmaTiling) Knobs() map[string]int64 {
	return map[string]int64{"warpgroups": t.warpgroups, "tile_n": t.tileN, "q_in_regs": ops.OnOff(t.qInRegs)}
}

// wgmmaCosts are the coefficients by which wgmma's tilings are ranked.
type wgmmaCosts struct {
	OneWarpgroup, ThreeWarpgroups, FourWarpgroups float64 // the cost of a score, if it is 1 with two
	Prologue                                      float64 // a work tile's fixed cost, in keys
}

// mostWarpgroups returns how many leave a thread the registers for what the call adds to plain attention.
func (j job) mostWarpgroups() int64 {
	switch {
	case j.paged() || j.capped() || j.drops():
		return 2
	case j.form() != plainJob:
		return 3
	}
	return 4
}

func (j job) chooseWgmmaTiling(gpu *driver.Properties, mostWarpgroups int64) (wgmmaTiling, *ops.Ranking) {
	headDim, headDimV := j.chunkSizes()
	two := wgmmaTiling{warpgroups: 2, tileN: 128 - 32*ops.Bit(max(headDim, headDimV) > 128) - 32*ops.Bit(max(headDim, headDimV) > 192)}
	if j.capped() && max(headDim, headDimV) > 128 {
		two.tileN = 32 // with more, ptxas spills the descriptors
	}
	if j.drops() {
		two.tileN = min(two.tileN, 64) // with more, ptxas interleaves so many draws that it spills
	}
	for j.registers(two) > 192 && two.tileN > 32 {
		two.tileN -= 32
	}
	if two.qInRegs = true; j.registers(two) > 192 {
		two.qInRegs = false
	}
	one := two
	if one.warpgroups = 1; j.visibleKeys() < 1024 {
		one.tileN = min(one.tileN, 64)
	}
	var tilings []wgmmaTiling
	for _, t := range []wgmmaTiling{two, one} { // wide heads leave room for few keys
		for j.withStages(gpu, t).stages < 3 && t.tileN > 32 {
			t.tileN -= 32
		}
		if t.warpgroups == 1 && j.wgmmaSharedBytes(j.withStages(gpu, t)) > gpu.SharedPerBlock {
			t.tileN = 16
		}
		if j.wgmmaSharedBytes(j.withStages(gpu, t)) <= gpu.SharedPerBlock {
			tilings = append(tilings, t)
		}
	}
	if max(headDim, headDimV) <= 64 && !present(j.mask) { // with small heads, more warps hide more of the softmax
		tilings = append(tilings, wgmmaTiling{warpgroups: 3, tileN: 128}, wgmmaTiling{warpgroups: 4, tileN: 64})
	}
	tilings = slices.DeleteFunc(tilings, func(t wgmmaTiling) bool { return t.warpgroups > mostWarpgroups || (j.fp8() && t.warpgroups != 2) })
	return ops.Choose(gpu, wgmmaCostsByArch, ops.RelativeTime, slices.Values(tilings), func(c *wgmmaCosts, t wgmmaTiling) float64 {
		return []float64{1: c.OneWarpgroup, 2: 1, 3: c.ThreeWarpgroups, 4: c.FourWarpgroups}[t.warpgroups] * j.busiestScores(gpu, c, t)
	})
}

// busiestScores estimates how many scores the busiest SM computes, masked ones included.
func (j job) busiestScores(gpu *driver.Properties, c *wgmmaCosts, t wgmmaTiling) float64 {
	rows, workTiles := 64*t.warpgroups, j.workTiles(t.warpgroups)
	longest := float64(ops.RoundUp(j.visibleKeys(), t.tileN)) + c.Prologue
	even := float64(ops.CeilDiv(workTiles, gpu.SMs)) * longest
	if j.causal == everyKey {
		return float64(rows) * even
	}
	mean := float64(j.visiblePairs()/j.queries()+(rows+t.tileN)/2) + c.Prologue
	return float64(rows) * min(even, max(float64(workTiles)/float64(gpu.SMs)*mean, min(longest, 2*mean)))
}

// wgmmaSharedBytes returns the size of the kernel's Shared, and room to align it.
func (j job) wgmmaSharedBytes(t wgmmaTiling) int64 {
	headDim, headDimV := j.chunkSizes()
	return t.qStages*headTileBytes(64*t.warpgroups, headDim) + t.stages*headTileBytes(t.tileN, max(headDim, headDimV)) +
		t.epilogueStages*headTileBytes(64*t.warpgroups, 64) + 512 + 128*ops.Bit(j.ragged != nil) + 1024 + j.stagingBytes(t)
}

// fp8Stages is how many tiles of codes kernels/attention/paged_fp8.cuh holds.
const fp8Stages = 3

// stagingBytes returns their size, with what an FP8 cache adds to the kernel's Shared.
func (j job) stagingBytes(t wgmmaTiling) int64 {
	return ops.Bit(j.fp8()) * (fp8Stages*t.tileN*ops.PowerOfTwo(max(j.dim(), j.valueDim(), 64)) + 128)
}

// withStages spends shared memory on stages, the most valuable first.
func (j job) withStages(gpu *driver.Properties, t wgmmaTiling) wgmmaTiling {
	t.stages, t.qStages, t.epilogueStages = 2, 1, 1
	wishes := []*int64{&t.stages, &t.stages, &t.qStages, &t.epilogueStages, &t.stages, &t.stages}
	if j.dim() > mostColumns { // without a third stage, keys cannot load while the last ones are in use
		t.epilogueStages, wishes = 0, slices.Insert(wishes, 1, &t.epilogueStages)
	}
	for _, wish := range wishes {
		if *wish++; j.wgmmaSharedBytes(t) > gpu.SharedPerBlock || (t.qInRegs && t.qStages > 1) {
			*wish--
		}
	}
	return t
}

// planWgmma leaves out a ragged batch's sequences of up to decodeQueries.
func (j job) planWgmma(b *ops.Builder, decodeQueries int64) error {
	t, ranking := j.typicalPrefill().chooseWgmmaTiling(b.GPU, j.mostWarpgroups())
	t.warpgroups, t.tileN, t.qInRegs = b.Knob("warpgroups", t.warpgroups, 1, 4), b.Knob("tile_n", t.tileN, 16, 256), b.Switch("q_in_regs", t.qInRegs)
	t = j.withStages(b.GPU, t)
	t.stages, t.qStages = b.Knob("stages", t.stages, 1, 8), b.Knob("q_stages", t.qStages, 1, 2)
	t.epilogueStages = b.Knob("epilogue_stages", t.epilogueStages, 1, 2)
	headDim, headDimV := j.chunkSizes()
	if t.stages < 2 || j.wgmmaSharedBytes(t) > b.GPU.SharedPerBlock || j.registers(t) > []int64{1: 224, 2: 208, 3: 144, 4: 96}[t.warpgroups] {
		return b.Refuse("cannot fit the tiling %+v", t)
	}
	if j.fp8() && (t.warpgroups != 2 || t.tileN%32 != 0 || t.tileN > 128) {
		return b.Refuse("needs 2 warpgroups and a tile_n of 32, 64, 96 or 128 for an FP8 cache, but the tiling is %+v", t)
	}
	var scheduler *ops.Params
	workTiles, boxRows := j.workTiles(t.warpgroups), t.tileN
	switch {
	case workTiles > ops.MaxCoordinate:
		return b.Refuse("needs %d tiles for this input, and has at most %d", workTiles, ops.MaxCoordinate)
	case j.ragged != nil:
		scheduler, workTiles = j.planTileList(b, 64*t.warpgroups, j.heads(), decodeQueries)
		workTiles *= chunksOf(j.valueDim())
	default:
		scheduler = j.planScheduler(b, t)
	}
	producerWarps := int64(1)
	if j.fp8() {
		boxRows = 1 // its maps are not used
	} else if j.paged() {
		both := j.pageSize() | t.tileN
		boxRows = both & -both // the largest power of two that divides both
		if boxes := t.tileN / boxRows; t.warpgroups > 1 {
			producerWarps = min(b.Knob("producer_warps", 4, 1, 4), boxes&-boxes)
		}
	}
	g := ops.Grid(min(workTiles, b.GPU.SMs), 1, 128*t.warpgroups+32+96*ops.Bit(t.warpgroups > 1))
	g.Shared = j.wgmmaSharedBytes(t)
	kernel := j.kernel(wgmma, "wgmma", "AttentionWgmma", ops.Config{
		"HeadDim": headDim, "HeadDimV": headDimV, "Chunks": chunksOf(j.valueDim()), "Warpgroups": t.warpgroups, "TileN": t.tileN, "BoxRows": boxRows, "QInRegs": t.qInRegs,
		"Stages": t.stages, "QStages": t.qStages, "EpilogueStages": t.epilogueStages, "ProducerWarps": producerWarps, "Fp8Stages": fp8Stages,
		"PairedMask": j.pairedMask(), "PromotionInterval": b.PromotionInterval(j.visibleKeys(), t.tileN, ops.MaxChain(j.out.Type)),
	})
	kernel.Ranking = ranking
	params := withMaps([]string{"q", "k", "v", "out"}, []ops.View{j.q, j.k, j.v, j.out}, []int64{64 * t.warpgroups, boxRows, boxRows, 16}, j.params(), j.ragged != nil)
	b.Launch(kernel, g, params.Struct("scheduler", scheduler))
	return nil
}

// l2ForKeys returns how much of L2 the keys and values of the heads that run together may take.
func l2ForKeys(gpu *driver.Properties) int64 { return max(gpu.L2Bytes/3, 1<<20) }

// planScheduler returns a dense batch's WorkTileScheduler.
func (j job) planScheduler(b *ops.Builder, t wgmmaTiling) *ops.Params {
	headDim, headDimV := j.chunkSizes()
	// Work tiles of one length need no sorting, and neighbours then share their keys soonest.
	heads, tiles, headsInL2 := j.batch()*j.kvHeads(), ops.CeilDiv(j.queries(), 64*t.warpgroups), int64(1)
	if j.causal != everyKey {
		headGroups := ops.CeilDiv(heads*j.visibleKeys()*(headDim+headDimV*chunksOf(j.valueDim()))*2, l2ForKeys(b.GPU))
		headsInL2 = ops.CeilDiv(heads, headGroups)
	}
	headsInL2 = b.Knob("heads_in_l2", headsInL2, 1, heads)
	uneven, workTiles := present(j.lengths) || (j.causal != everyKey && headsInL2 < heads), j.workTiles(t.warpgroups)
	dynamic := b.Switch("dynamic_scheduler", uneven && workTiles > 2*b.GPU.SMs)

	counter := j.out
	if dynamic {
		counter = b.Zeroed(4)
	}
	return new(ops.Params).Int("count", workTiles/chunksOf(j.valueDim())).Int("tiles", tiles).Int("heads", heads).Int("heads_in_l2", headsInL2).
		Divisor("tiles_in_l2", headsInL2*tiles).Address("counter", counter).Bool("dynamic", dynamic)
}

// withMaps returns the first parameters of a kernel on wgmma: the arrays' maps, the job, and the arrays' MapStrides.
func withMaps(names []string, views []ops.View, boxRows []int64, job *ops.Params, ragged bool) *ops.Params {
	p := new(ops.Params)
	for i, rows := range boxRows {
		m := ops.TensorMapOf(views[i], 64, rows)
		m.Promote256 = m.Strides[0]%256 == 0 && m.Shape[0]%128 == 0
		p.TensorMap(names[i], m)
	}
	p.Struct("job", job)
	for i, v := range views {
		unit, _ := ops.BatchAxisOf(v)
		packed := ragged && v.Shape[batchAxis] == 1 // its sequences follow each other along the rows
		p.Struct(names[i]+"_strides", new(ops.Params).Int("batch", v.Strides[batchAxis]/unit*ops.Bit(!packed)).Int("head", v.Strides[headAxis]/unit))
	}
	return p
}
