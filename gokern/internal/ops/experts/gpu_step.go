package experts

import (
	"slices"

	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/quantized"
)

// This file plans kernels/experts/step.cuh.

const (
	mostStepTokens = 8        // the columns of an mma.sync
	mostInputBytes = 64 << 10 // every block holds all of its input, beside a pipeline and the next kernel
	mostPrefetched = 32 << 20 // that L2 keeps until they are used
	mostTileRows   = quantized.TileRows
)

// expertRows returns the rows from one expert to the next, if all lie as one weight that the kernel can load, or else zero.
func (l layer) expertRows(b *ops.Builder, x ops.View) (rows int64) {
	if w := l.weight.View; l.isQuantized() {
		var p quantized.Product
		if p, rows = l.stack().Joined(x); rows > 0 && p.TilesRefusal(b.GPU) != "" {
			return 0
		}
	} else if pitch := w.Strides[1]; ops.InVectors(w, 8) && pitch > 0 && w.Strides[0]%pitch == 0 {
		rows = max(w.Strides[0]/pitch, ops.Bit(l.experts == 1))
	}
	return rows * ops.Bit(rows <= maxSide/l.experts)
}

func (c mixture) servesStep(b *ops.Builder) bool {
	pairs, width, inner := c.keys.Count(), c.down.n, c.down.k
	return tensorCoreRefusal(b.GPU, wgmma, c.x.Type) == "" && c.x.Shape[0] <= mostStepTokens && pairs <= ops.WarpSize &&
		min(pairs, inner, c.down.experts) > 0 && width%stepColumns == 0 && inner%stepColumns == 0 && ops.InVectors(c.x, 8) &&
		2*max(c.x.Count(), pairs*inner) <= mostInputBytes && c.gateUp.expertRows(b, c.x) > 0 && c.down.expertRows(b, c.x) > 0
}

func (c mixture) planStep(b *ops.Builder, out ops.View) error {
	hidden := c.rowsOf(b, c.down.k)
	if err := b.Part("gate_up", stepLayer{c, c.gateUp, c.x, hidden, false}.plan); err != nil {
		return err
	}
	return b.Part("down", stepLayer{c, c.down, hidden, out, true}.plan)
}

// stepLayer is one of the two launches.
type stepLayer struct {
	call mixture
	layer
	x, out ops.View
	isDown bool
}

// passes returns how many tiles a task has of each expert.
func (s stepLayer) passes() int64 { return 2 - ops.Bit(s.isDown || s.call.interleaved) }

func (s stepLayer) slots() int64 { return min(s.call.keys.Count(), s.experts) }

func (s stepLayer) tiles(rows int64) int64 { return ops.CeilDiv(s.n/s.passes(), rows) }

// tasks returns the most that there are with tiles of so many rows.
func (s stepLayer) tasks(rows int64) int64 {
	if s.isDown {
		return s.tiles(rows)
	}
	return s.slots() * s.tiles(rows)
}

// denseRows returns the fewest rows of a tile with which the SMs need no more rounds than with the most.
func (s stepLayer) denseRows(b *ops.Builder) int64 {
	rows, step := int64(mostTileRows), 1+ops.Bit(!s.isDown && s.call.interleaved)
	for room := ops.RoundUp(s.tasks(rows), b.GPU.SMs); rows > step && s.tasks(rows-step) <= room; {
		rows -= step
	}
	return b.Knob("tile_rows", rows, step, mostTileRows)
}

// split returns the warps that multiply and the steps of a stage, of which a warp takes a multiple of grain. It looks for the
// least work for a warp, then for the least padding, and then for the largest stage.
func (s stepLayer) split(b *ops.Builder, stepBytes, grain int64) (warps, steps int64) {
	total, fitting := s.k/stepColumns, b.Knob("stage_kib", 26, 1, 64)<<10/stepBytes
	var least []int64
	for _, count := range []int64{8, 6} {
		for size := count * grain; size == count*grain || size <= fitting; size += count * grain {
			padded := ops.RoundUp(total, size)
			if cost := []int64{padded / count, padded, -size}; least == nil || slices.Compare(cost, least) < 0 {
				least, warps, steps = cost, count, size
			}
		}
	}
	return warps, steps
}

// weights returns the kernel's Tiles, their part of its Config and the size of a stage.
func (s stepLayer) weights(b *ops.Builder) (params *ops.Params, config ops.Config, rows, warps, steps, stageBytes int64) {
	if s.isQuantized() {
		p, _ := s.stack().Joined(s.x)
		warps, steps = s.split(b, p.TileStageBytes(2)/2, 2)
		params, config = p.TileParams(steps)
		return params, config, mostTileRows, warps, steps, p.TileStageBytes(steps)
	}
	warps, steps = s.split(b, mostTileRows*lineBytes, 1)
	rows, params = s.denseRows(b), new(ops.Params).Address("data", s.weight.View).Stride("pitch", s.weight.View, 1)
	return params, ops.Config{"TileRows": rows}, rows, warps, steps, rows * (steps*lineBytes + 16)
}

// plan shares an SM as package projections does: the first launch claims over half of its registers, and the second over half
// of its shared memory. So an SM holds a block of each, but never two of one.
func (s stepLayer) plan(b *ops.Builder) error {
	c, t := s.call, s.x.Type
	weights, config, rows, warps, steps, stageBytes := s.weights(b)
	registers, room, parts := int64(96), b.GPU.SharedPerBlock/2-3<<10, s.passes()
	if s.isDown {
		registers, room, parts = 72, b.GPU.SharedPerBlock/2+1<<10, s.slots()
	}
	const mostStages = 16
	tokens, tasks, blocks := c.x.Shape[0], s.tasks(rows), mostBlocks(b)
	fixed := s.x.Shape[0]*(s.k+8)*2 + 2*s.passes()*warps*tokens*mostTileRows*4 + 16*mostStages + 640
	needed := ops.CeilDiv(tasks, blocks) * parts * ops.CeilDiv(s.k/stepColumns, steps)
	stages := b.Knob("stages", min(max((room-fixed)/stageBytes, 2), needed, mostStages), 1, mostStages)
	g := ops.Grid(min(tasks, blocks), 1, 384)
	if g.Shared = max(fixed+stages*stageBytes, room); g.Shared > b.GPU.SharedPerBlock {
		return b.Refuse("cannot fit %d stages of %d bytes", stages, stageBytes)
	}
	name, formula := "moe_step_gate_up_", c.gate
	if s.isDown {
		name, formula = "moe_step_down_", gate{}
	}
	config.With(formula.config(t)).With(ops.Config{
		"Element": t, "Key": c.keys.Type, "Weight": c.weights.Type, "K": s.k, "Tokens": tokens, "TopK": c.keys.Shape[1], "Layers": 1,
		"Down": s.isDown, "Quantized": s.isQuantized(), "Biased": s.bias.Present(), "HasResidual": s.isDown && c.residual.Present(),
		"Prefetches": s.isDown && !s.isQuantized() && b.Switch("prefetch", s.bytesOf(s.slots()) <= mostPrefetched),
		"Warps":      warps, "Steps": steps, "Stages": stages, "Registers": registers,
	})
	b.Launch(ops.Kernel{Name: name + t.Short(), Header: "experts/step.cuh", Design: "StepExperts", Config: config}, g,
		new(ops.Params).Struct("weights", weights).Matrix("x", s.x).Matrix("bias", s.bias.Or(s.x)).Matrix("residual", c.residual.Or(s.x)).Matrix("out", s.out).
			Matrix("keys", c.keys).Matrix("routing_weights", c.weights).Int("experts", s.experts).Int("expert_rows", s.expertRows(b, c.x)).
			Int("rows", s.n/s.passes()).Divisor("tiles", s.tiles(rows)).Struct("gate", formula.params(t)))
	return nil
}
