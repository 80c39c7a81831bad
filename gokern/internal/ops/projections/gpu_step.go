package projections

import (
	"fmt"

	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/ops/matmul"
	"gokern/gokern/internal/ops/quantized"
	"gokern/gokern/internal/tensor"
)

// This file plans kernels/projections/step.cuh.

const (
	mostStepTokens = 4        // with more, each block's own copy and norm of x cost what the fusion saves
	mostInputBytes = 64 << 10 // every block holds all of x, and must leave room for a pipeline and for the next kernel
	stepColumns    = 64
	mostTileRows   = 16
	warps          = 8 // that multiply
)

func servesStep(gpu *driver.Properties, args []ops.Arg, spec ops.Spec) bool {
	s, _ := readStep(args)
	_, why := s.product(gpu, ops.View{Layout: spec.Results[0]}, ops.View{})
	return why == ""
}

// product returns the call's layers, or why the kernel cannot serve it.
func (s step) product(gpu *driver.Properties, out, sum ops.View) (quantized.Product, string) {
	p, why := s.joined(gpu, out)
	if why != "" {
		return p, why
	}
	inVectors := []ops.View{s.x.View, s.delta.View, sum, s.norm.weight.View, s.deltaNorm.weight.View}
	for _, l := range s.layers {
		inVectors = append(inVectors, l.weight.View)
	}
	for _, v := range inVectors {
		if v.Present() && !ops.InVectors(v, ops.Alignment/v.Type.Size()) {
			return p, "needs rows that are contiguous and aligned to 16 bytes"
		}
	}
	if tokens, k := s.x.Shape[0], s.x.Shape[1]; tokens > mostStepTokens || s.x.Bytes() > mostInputBytes || k%stepColumns != 0 {
		return p, fmt.Sprintf("needs x to have at most %d rows and %d bytes, and a multiple of %d columns", mostStepTokens, mostInputBytes, stepColumns)
	}
	if s.layers[0].isQuantized() {
		return p, p.TilesRefusal(gpu)
	}
	return p, ""
}

// firstTiles returns the number of each layer's first tile of so many rows, and then the count of all.
func firstTiles(p matmul.Product, rows int64) []int64 {
	first := []int64{0}
	for i, l := range p.Layers {
		first = append(first, first[i]+ops.CeilDiv(l.Outputs, rows))
	}
	return first
}

// tiles counts a gate's and up's as one.
func tiles(p matmul.Product, rows int64) int64 {
	return firstTiles(p, rows)[len(p.Layers)] >> ops.Bit(p.Gated)
}

// denseTileRows returns the fewest rows with which the SMs need no more rounds than with the most.
func denseTileRows(gpu *driver.Properties, p matmul.Product) int64 {
	rows, room := int64(mostTileRows), ops.RoundUp(tiles(p, mostTileRows), gpu.SMs)
	for rows > 1 && tiles(p, rows-1) <= room {
		rows--
	}
	return rows
}

// shareOfSM returns a thread's registers and a block's shared memory. A step's layers take turns with and without a norm. The
// first kind claims over half of an SM's registers, and the second over half of its shared memory. So an SM holds a block of
// two layers in a row, but never two of one, which would take twice as long as the rest.
func (s step) shareOfSM(gpu *driver.Properties) (registers, shared int64) {
	if s.norm.weight.Present() {
		return 96, gpu.SharedPerBlock/2 - 3<<10
	}
	return 72, gpu.SharedPerBlock/2 + 1<<10
}

func (s step) planGPU(b *ops.Builder, out, sum ops.View) error {
	p, why := s.product(b.GPU, out, sum)
	if why != "" {
		return b.Refuse("%s", why)
	}
	tokens, k, packed := s.x.Shape[0], s.x.Shape[1], s.layers[0].isQuantized()
	// A warp's steps are whole groups of a quantised weight, and the stages are as even as that allows.
	unit, stepBytes := int64(warps), int64(mostTileRows*stepColumns*2)
	if packed {
		unit, stepBytes = 2*warps, p.TileStageBytes(2)/2
	}
	mostSteps := max(b.Knob("stage_kib", 20, 1, 64)<<10/stepBytes/unit, 1) * unit
	steps := ops.RoundUp(ops.CeilDiv(k/stepColumns, ops.CeilDiv(k/stepColumns, mostSteps)), unit)

	var weights *ops.Params
	var config ops.Config
	var rows, stageBytes int64
	if packed {
		weights, config = p.TileParams(steps)
		rows, stageBytes = quantized.TileRows, p.TileStageBytes(steps)
	} else {
		rows = b.Knob("tile_rows", denseTileRows(b.GPU, p.Product), 1, mostTileRows)
		weights, config, stageBytes = denseTiles(p.Product), ops.Config{"TileRows": rows}, rows*(steps*stepColumns+8)*2
	}
	count, passes := tiles(p.Product, rows), 1+ops.Bit(s.gated)
	registers, room := s.shareOfSM(b.GPU)
	g := ops.Grid(min(count, b.GPU.SMs), 1, 32*warps+128)

	const mostStages = 16
	fixed := tokens*((k+8)*2+2*warps*(passes*mostTileRows+1)*4) + 16*mostStages + 256
	needed := ops.CeilDiv(count, b.GPU.SMs) * passes * ops.CeilDiv(k/stepColumns, steps)
	stages := b.Knob("stages", min(max((room-fixed)/stageBytes, 2), needed, mostStages), 1, mostStages)
	if g.Shared = max(fixed+stages*stageBytes, room); g.Shared > b.GPU.SharedPerBlock {
		return b.Refuse("cannot fit %d stages of %d bytes", stages, stageBytes)
	}

	config.With(ops.Config{
		"Element": s.x.Type, "K": k, "Tokens": tokens, "Layers": len(s.layers), "Quantized": packed, "Gated": s.gated,
		"Activation": matmul.ActivationFormula(s.activation.Text, s.x.Type), "Normed": s.norm.weight.Present(), "HasDelta": s.delta.Present(),
		"HasResidual": s.residual.Present(), "Warps": warps, "Steps": steps, "Stages": stages, "Registers": registers,
	})
	b.Launch(ops.Kernel{Name: "step_linear_" + s.x.Type.Short(), Header: "projections/step.cuh", Design: "StepLinear", Config: config}, g,
		new(ops.Params).Struct("weights", weights).Struct("layers", p.Params()).Matrix("x", s.x.View).Matrix("delta", s.delta.Or(s.x.View)).
			Matrix("residual", s.residual.Or(s.x.View)).Matrix("sum", sum.Or(s.x.View)).Struct("norm", s.norm.params()).Struct("delta_norm", s.deltaNorm.params()).
			Int("first_tile", firstTiles(p.Product, rows)[:len(p.Layers)]...).Int("tiles", count))
	return nil
}

// denseTiles returns a DenseTiles.
func denseTiles(p matmul.Product) *ops.Params {
	params := new(ops.Params)
	for _, l := range p.Layers {
		params.Address("data", l.Weight)
	}
	for _, l := range p.Layers {
		params.Stride("pitch", l.Weight, 0)
	}
	return params
}

func (n norm) params() *ops.Params {
	if !n.weight.Present() {
		return new(ops.Params).Int("weight", 0).Int("eps", 0).Int("offset", 0)
	}
	return new(ops.Params).Address("weight", n.weight.View).Number("eps", n.eps, tensor.Float64).Number("offset", n.offset, tensor.Float64)
}
