package quantized

import (
	"gokern/gokern/internal/driver"
	"gokern/gokern/internal/ops"
	"gokern/gokern/internal/tensor"
)

// This file describes a Product's weights to QuantizedTiles, of kernels/projections/weight_tiles.cuh.

// TileRows is how many rows of a weight such a tile has.
const TileRows = 16

// TilesRefusal returns why the weights cannot be loaded in those tiles, if they cannot.
func (p Product) TilesRefusal(gpu *driver.Properties) string {
	if w := p.weight(0); w.groups() > 1 && 128%w.group != 0 {
		return "needs groups that divide 128, or a whole row"
	}
	return p.Refusal(gpu)
}

// tileGroup returns the GroupSize for stages of so many steps.
func (f format) tileGroup(steps int64) int64 {
	if f.groups() == 1 {
		return ops.RoundUp(f.k, steps*stepColumns)
	}
	return f.group
}

// TileStageBytes returns the size of a stage of so many steps, which must be even.
func (p Product) TileStageBytes(steps int64) int64 {
	w := p.weight(0)
	return ops.RoundUp(steps*w.stepBytes()*TileRows/slabRows+ops.CeilDiv(steps*stepColumns, w.tileGroup(steps))*w.recordBytes(), 128)
}

// TileParams returns the QuantizedTiles for stages of so many steps, and its part of the kernel's Config.
func (p Product) TileParams(steps int64) (*ops.Params, ops.Config) {
	params, first := new(ops.Params), p.weight(0)
	for i := range p.Layers {
		w := p.weight(i)
		start := w.packed
		start.Type = tensor.Float16 // since a box has at most 256 elements a side
		params.TensorMap("codes", ops.TensorMap{
			Start: start, Shape: [3]int64{pieceBytes / 2, w.codeBytes() / pieceBytes, w.slabs()}, Strides: [2]int64{pieceBytes, w.slabBytes()},
			Box: [2]int64{pieceBytes / 2 * TileRows / slabRows, steps * w.stepBytes() / pieceBytes},
		})
	}
	for _, l := range p.Layers {
		params.Address("data", l.Weight)
	}
	params.Int("pitch", first.slabBytes()).Int("common_zero", first.middle()*ops.Bit(first.signed)).Int("padding", make([]int64, 6-len(p.Layers))...)
	return params, first.config().With(ops.Config{"GroupSize": first.tileGroup(steps)})
}
