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
	if group := p.weight(0).group; group != 32 && group != 64 && group != 128 {
		return "needs groups of 32, 64 or 128"
	}
	return p.Refusal(gpu)
}

// TileStageBytes returns the size of a stage of so many steps, which must be even.
func (p Product) TileStageBytes(steps int64) int64 {
	w := p.weight(0)
	return ops.RoundUp(steps*w.stepBytes()*TileRows/slabRows+steps*stepColumns/w.group*w.recordBytes(), 128)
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
	return params, first.config().With(ops.Config{"GroupSize": first.group})
}
