package quantized

import (
	"iter"
	"math"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
)

// fewTokens is the most at which a tile waits for memory rather than the tensor cores.
const fewTokens = 32

func (j job) chooseTiling(gpu *driver.Properties) (best tiling) {
	least := math.Inf(1)
	for t := range j.candidates() {
		if cost := j.cost(gpu, t); cost < least && j.depth(gpu, t) > 2 && j.fits(gpu, t, j.depth(gpu, t)) {
			best, least = t, cost
		}
	}
	return best
}

// candidates yields each tiling that is best for some shape. Their few widths let many batch sizes share a kernel.
func (j job) candidates() iter.Seq[tiling] {
	widths := []int64{64, 96, 128, 160, 176, 192, 224, 256}
	if j.m() <= fewTokens {
		widths = []int64{max(ops.PowerOfTwo(j.m()), 8)}
	}
	return func(yield func(tiling) bool) {
		if j.m() > 128 && !yield(tiling{groups: 2, slabs: 2, tokens: 128, steps: 2, ways: 1, split: 1, resident: 1}) {
			return
		}
		for _, tokens := range widths {
			steps := j.w.mostSteps()
			if tokens > fewTokens {
				steps = 2
			}
			for _, shape := range [][2]int64{{1, 1}, {1, 2}, {1, 4}, {2, 1}, {2, 2}, {3, 1}, {4, 1}} {
				for _, split := range []int64{1, 2, 3, 4, 6, 8} {
					t := tiling{groups: shape[0], slabs: 1, tokens: tokens, steps: steps, ways: shape[1], split: split, resident: 1}
					roomy := tokens <= 128 || (t.groups == 2 && t.ways*split == 1)
					if roomy && !yield(t) {
						return
					}
				}
			}
		}
	}
}

// cost ranks tilings by an estimate of their nanoseconds on an H100, less what all of them share.
func (j job) cost(gpu *driver.Properties, t tiling) float64 {
	tiles := j.tiles(t.tokens, t.groups*t.slabs).Count()
	waves := float64(ops.CeilDiv(tiles, ops.Clusters(gpu, t.split)))
	busy, groups, tokens := float64(tiles*t.split)/waves, float64(t.groups), float64(t.tokens)

	// Of one step. Other groups fill some of the gaps that one's decoding leaves on the tensor cores.
	slabs := groups * float64(t.slabs)
	weights, x := slabs*float64(j.w.stepBytes()), float64(min(t.tokens, j.m()))*128
	products := slabs * max(0.93*max(tokens, 16)+9.54+7.93*float64(j.w.bits)+68/(groups*float64(t.ways*t.slabs)), 68.1)
	step := ops.Slowest(products, busy*weights/3180, (weights+x)/98.2)

	steps, shared := float64(ops.CeilDiv(j.stages(t), t.ways*t.split)*t.ways*t.steps), float64(ops.Bit(t.ways*t.split > 1))
	meeting := 401*float64(ops.Bit(t.split > 1)) + 92.8*float64(t.split*t.ways-1) + shared*10.9*slabs*tokens
	return waves*(steps*step+1.34*slabs*tokens+meeting) + 754*shared*(waves-1) // blocks that share k do not stay
}
