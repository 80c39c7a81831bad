package quantized

import (
	"iter"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// fewTokens is the most at which a tile waits for memory rather than the tensor cores.
const fewTokens = 32

func (j job) chooseTiling(gpu *driver.Properties) (tiling, *ops.Ranking) {
	return ops.ChooseByClass(j.m(), func(rows int64) (tiling, *ops.Ranking) {
		j.out = j.out.WithRows(rows)
		return j.bestTiling(gpu)
	})
}

func (j job) bestTiling(gpu *driver.Properties) (tiling, *ops.Ranking) {
	fitting := func(yield func(tiling) bool) {
		for t := range j.candidates() {
			if stages := j.maxStages(gpu, t); stages > 2 && j.fits(gpu, t, stages) && !yield(t) {
				return
			}
		}
	}
	return ops.Choose(gpu, wgmmaCostsByArch, ops.Nanoseconds, fitting, func(c *wgmmaCosts, t tiling) float64 { return j.nanoseconds(gpu, c, t) })
}

// candidates yields each tiling that is best for some shape. Their few widths let many batch sizes share a kernel.
func (j job) candidates() iter.Seq[tiling] {
	widths := []int64{64, 96, 128, 160, 176, 192, 224, 256}
	if j.m() <= fewTokens {
		widths = []int64{max(ops.PowerOfTwo(j.m()), 8)}
	}
	mostConsumers := int64(4)
	if (j.activation != "" || present(j.residual)) && j.m() > fewTokens && !j.pairedOutputs() {
		mostConsumers = 2 // more would leave that epilogue too few registers
	}
	return func(yield func(tiling) bool) {
		if j.m() > 128 && !yield(tiling{warpgroups: 2, slabs: 2, tokens: 128, steps: 2, kSlices: 1, clusterK: 1, blocksPerSM: 1}) {
			return
		}
		for _, tokens := range widths {
			steps := j.w.maxSteps()
			if tokens > fewTokens {
				steps = 2
			}
			for _, shape := range [][2]int64{{1, 1}, {1, 2}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}} {
				for _, clusterK := range []int64{1, 2, 3, 4, 6, 8} {
					t := tiling{warpgroups: shape[0], slabs: 1, tokens: tokens, steps: steps, kSlices: shape[1], clusterK: clusterK, blocksPerSM: 1}
					roomy := tokens <= 128 || (t.warpgroups == 2 && t.kSlices*clusterK == 1)
					// One gated slab alone would load two.
					if roomy && t.warpgroups*t.kSlices <= mostConsumers && j.stagedSlabs(t) < 2*t.warpgroups && !yield(t) {
						return
					}
				}
			}
		}
	}
}

// wgmmaCosts are the coefficients by which wgmma's tilings are ranked, in nanoseconds unless they are rates.
type wgmmaCosts struct {
	// Decoding and multiplying one step of one slab.
	PerToken     float64
	PerStep      float64
	PerBit       float64 // of a code
	DecodingGap  float64 // that the tensor cores idle, which the block's other slabs and warpgroups divide
	ShortestStep float64

	BytesPerNs   float64 // of DRAM
	SMBytesPerNs float64 // that one SM takes in

	// For a tile.
	Epilogue          float64 // for a token of a slab
	ClusterReduction  float64
	ReductionPerPart  float64 // of k, beyond the first
	ReductionPerToken float64 // of a slab
	NewBlock          float64 // in each wave but the first: a kernel that splits k is not persistent
}

// nanoseconds estimates a tiling's time, less what all of a call's share.
func (j job) nanoseconds(gpu *driver.Properties, c *wgmmaCosts, t tiling) float64 {
	tiles := j.tiles(t.tokens, t.warpgroups*t.slabs).Count()
	waves := float64(ops.CeilDiv(tiles, ops.MaxActiveClusters(gpu, t.clusterK)))
	busySMs, warpgroups, tokens := float64(tiles*t.clusterK)/waves, float64(t.warpgroups), float64(t.tokens)

	slabs := warpgroups * float64(t.slabs)
	weights, x := slabs*float64(j.w.stepBytes()), float64(min(t.tokens, j.m()))*128
	compute := slabs * max(c.PerToken*max(tokens, 16)+c.PerStep+c.PerBit*float64(j.w.bits)+c.DecodingGap/(warpgroups*float64(t.kSlices*t.slabs)), c.ShortestStep)
	step := ops.SmoothMax(compute, busySMs*weights/c.BytesPerNs, (float64(j.stagedSlabs(t)*j.w.stepBytes())+x)/c.SMBytesPerNs)

	parts := t.kSlices * t.clusterK
	steps, splitK := float64(ops.CeilDiv(j.kTiles(t), parts)*t.kSlices*t.steps), float64(ops.Bit(parts > 1))
	reduction := c.ClusterReduction*float64(ops.Bit(t.clusterK > 1)) + c.ReductionPerPart*float64(parts-1) + splitK*c.ReductionPerToken*slabs*tokens
	return waves*(steps*step+c.Epilogue*slabs*tokens+reduction) + c.NewBlock*splitK*(waves-1)
}
